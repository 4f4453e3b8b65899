"""A seat whose every request gets a row at once, for libraries that need batches of one size."""

from typing import Any

import numpy as np

from stepwell._agents.requests import Requests
from stepwell._batch import Batch, Finals, columns_of, finals_of
from stepwell._envs.base import Envs
from stepwell._envs.common import CommonCalls
from stepwell._envs.internals import SeatInternals
from stepwell._errors import EnvError
from stepwell._pool.arguments import ResetOptions
from stepwell._pool.rows import Ids
from stepwell._seeding import Seed
from stepwell._transport.messages import Op, step_op
from stepwell._values.infos import Info, Infos
from stepwell._values.spaces import Array, Layout

INACTIVE = "inactive"
_FIELDS = ("rewards", "terminated", "truncated", "first", "interrupted")
_TOTALS = ("episode_returns", "episode_lengths")


class FixedSeat(CommonCalls):
    """An agent that is not due repeats its observation, with reward 0 and `info["inactive"]`.

    The action for such a row is ignored. The worlds always reset by themselves, because a caller
    that reset one agent would end the episode for all. Without `autoreset`, the first row of the
    next episode is kept here until the caller asks for it.
    """

    def __init__(self, seat: SeatInternals, requests: Requests, op: Op) -> None:
        self._internals, self._requests, self._op = seat, requests, op
        self._layout = Layout(seat.observation_space)
        self.num_envs, self.autoreset = seat.num_envs, op is Op.STEP_WITH_AUTORESET
        self.observation_space, self.action_space = seat.observation_space, seat.action_space
        self.render_mode, self.metadata = seat.base.description.render_mode, seat.metadata
        count = seat.num_envs
        self._worlds = np.array([world for world, _ in seat.agents])

        # Each agent's latest row, and what its step returned if its episode ended there.
        self._obs, self._last_obs = (
            [np.zeros((count, *leaf.shape), leaf.dtype) for leaf in self._layout.leaves]
            for _ in range(2)
        )
        self._infos: list[Info] = [{} for _ in range(count)]
        self._last_infos = list(self._infos)
        reward: Any = np.dtype((np.float64, seat.origin.reward_shape))
        kinds = (reward, np.bool_, np.bool_, np.bool_, np.bool_, reward, np.int64)
        self._fields: dict[str, Array] = {
            name: np.zeros(count, kind) for name, kind in zip(_FIELDS + _TOTALS, kinds, strict=True)
        }
        self._unshown = np.zeros(count, np.bool_)  # The caller has not seen that row yet.
        self._due = np.zeros(count, np.bool_)  # It has, and has not answered it.
        self._requested = np.zeros(count, np.bool_)
        self._renewed = np.zeros(count, np.bool_)  # Reset already, but not at this row's request.
        self._needs_reset = np.ones(count, np.bool_)

    def async_reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> None:
        chosen = self._requests.select(ids)
        votes = self._requests.votes(chosen, seed, options)
        for world, vote in votes.items():
            rows = self._worlds == world
            asked = chosen[rows[chosen]]
            own_options = vote.options and vote.options.open()
            is_plain = vote.seed is None and not own_options
            if self._renewed[asked].all() and (is_plain or not self._unshown[asked].any()):
                continue
            self._requests.async_reset(asked[:1], seed=[vote.seed], options=own_options)
            self._unshown[rows] = self._due[rows] = False
            self._renewed[rows] = True
        self._renewed[chosen], self._requested[chosen] = False, True
        self._needs_reset[chosen] = False

    def send(self, actions: Any, ids: Ids | None = None) -> None:
        chosen = self._requests.select(ids)
        self._requests.send_some(actions, chosen, self._due[chosen] & ~self._needs_reset[chosen])
        self._due[chosen], self._requested[chosen] = False, True
        if self._op is Op.STEP_OR_RESET and len(resetting := chosen[self._needs_reset[chosen]]):
            self.async_reset(resetting)

    def recv(self, n: int | None = None, *, timeout: float | None = None) -> Batch:
        """Return all requested rows, whatever `n` is; or none, if `timeout` runs out."""
        ids = self._requested.nonzero()[0]
        if not self._unshown[ids].all():
            has_rows = bool(self._unshown[ids].any())
            try:
                batch, is_whole = self._requests.receive_round(timeout, has_rows=has_rows)
            except EnvError as error:
                self._needs_reset[error.ids] = self._op is Op.STEP_OR_RESET
                raise
            self._keep(batch)
            if not is_whole:
                ids = ids[:0]
        return self._show(ids)

    def reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> Batch:
        self.async_reset(ids, seed=seed, options=options)
        return self.recv()

    def step(self, actions: Any, ids: Ids | None = None) -> Batch:
        self.send(actions, ids)
        return self.recv()

    def view(self, ids: Ids | None = None, *, autoreset: bool | None = None) -> Envs:
        op = step_op(self.autoreset if autoreset is None else autoreset)
        return self._internals.fixed_view(op, ids)

    def close(self) -> None:
        self._requests.leave("given up")

    def _keep(self, batch: Batch) -> None:
        ids = batch.ids
        self._unshown[ids] = True
        for name, field in self._fields.items():
            field[ids] = getattr(batch, name)
        for target, column in zip(self._obs, columns_of(batch), strict=True):
            target[ids] = column
        for row, info in zip(ids.tolist(), batch.infos, strict=True):
            self._infos[row] = info
        if (finals := finals_of(batch)) is not None:
            ended = ids[finals.positions]
            for target, column in zip(self._last_obs, finals.columns, strict=True):
                target[ended] = column
            for row, info in zip(ended.tolist(), finals.infos, strict=True):
                self._last_infos[row] = info

    def _show(self, ids: Array) -> Batch:
        fresh = self._unshown[ids]
        columns = [column[ids] for column in self._obs]
        rewards, terminated, truncated, first, interrupted = (self._fields[n][ids] for n in _FIELDS)
        infos = [
            self._infos[row] if is_fresh else _marked(self._infos[row])
            for row, is_fresh in zip(ids.tolist(), fresh.tolist(), strict=True)
        ]
        totals = [self._fields[name][ids] for name in _TOTALS]
        done = terminated | truncated
        for name in _FIELDS:  # These are reported once.
            self._fields[name][ids] = 0
        self._due[ids[fresh]] = True
        self._unshown[ids] = self._requested[ids] = self._renewed[ids] = False

        finals, positions = None, done.nonzero()[0]
        ended = ids[positions]
        if len(ended):
            last = [column[ended] for column in self._last_obs]
            last_infos = [self._last_infos[row] for row in ended.tolist()]
            for name in _TOTALS:
                self._fields[name][ended] = 0
            if self.autoreset:
                finals = Finals(positions, last, Infos.of(last_infos))
            else:
                for column, part in zip(columns, last, strict=True):
                    column[positions] = part
                for position, info in zip(positions.tolist(), last_infos, strict=True):
                    infos[position] = info
                first[positions] = self._due[ended] = False
                self._needs_reset[ended] = True
                self._unshown[ended] = self._renewed[ended] = self._fields["first"][ended] = True
        return Batch(
            ids, self._layout, columns, Infos.of(infos), finals, rewards, terminated, truncated,
            done, first, interrupted, totals[0], totals[1],
        )  # fmt: skip


def _marked(latest: Info) -> Info:
    """Return the info of an inactive row. It keeps the mask, for a policy that expects one."""
    return {key: latest[key] for key in latest.keys() & {"action_mask"}} | {INACTIVE: True}
