"""Whole episodes on a seat, where one episode of a world gives a result for each agent."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import Generic

import numpy as np

from stepwell._agents.seat import Seat
from stepwell._batch import Batch
from stepwell._episodes.play import Ending, Player, Recorder, T
from stepwell._episodes.policy import Policy, actions_of
from stepwell._episodes.random_policy import RandomPolicy
from stepwell._episodes.schedule import Schedule
from stepwell._pool.envs import Envs
from stepwell._seeding import spread_seed
from stepwell._transport.spaces import count_nonzero


def play_episodes(
    envs: Envs,
    policy: Policy | None,
    recorder: Recorder[T],
    indices: Iterable[int],
    *,
    seed: int,
    max_episode_steps: int | None,
) -> Iterable[tuple[int, list[T]]]:
    """Each episode as it ends: its index, and one result, or one per agent that took part."""
    if isinstance(envs, Seat):
        return _SeatPlayer(envs, policy, recorder, indices, seed, max_episode_steps).play()
    player = Player(envs, policy, recorder, indices, seed=seed, max_episode_steps=max_episode_steps)
    return ((index, [result]) for index, result in player.play())


class _SeatPlayer(Generic[T]):
    """Episode k is played in world k % worlds, so every seat of a pool plays the same ones."""

    def __init__(
        self,
        seat: Seat,
        policy: Policy | None,
        recorder: Recorder[T],
        indices: Iterable[int],
        seed: int,
        limit: int | None,
    ) -> None:
        self._seat = seat.view(autoreset=False)._advising("")  # The run ends with an error.
        self._policy = RandomPolicy(self._seat) if policy is None else policy
        self._recorder, self._seed, self._limit = recorder, seed, limit
        self._worlds = np.array([world for world, _ in seat.agents])
        count, own = seat._num_worlds, set(self._worlds.tolist())
        self._schedule = Schedule((k for k in indices if k % count in own), count, pinned=True)
        self._steps = np.zeros(seat.num_envs, np.int64)
        # By world and by row: whether the agent terminated, and whether it was truncated.
        self._ends: defaultdict[int, dict[int, tuple[bool, bool]]] = defaultdict(dict)

    def play(self) -> Generator[tuple[int, list[T]], None, None]:
        self._start(dict.fromkeys(self._worlds.tolist()))
        while self._schedule.playing:
            if len(batch := self._seat.recv()):
                self._answer(batch)
            finished = [w for w in self._seat._finished_worlds() if w in self._schedule.playing]
            for world in finished:
                if played := self._finish(world):
                    yield played
            self._start(finished)

    def _start(self, worlds: Iterable[int]) -> None:
        assigned = self._schedule.assign(worlds)
        seeds = dict(zip(assigned, spread_seed(self._seed, assigned.values()), strict=True))
        if not seeds:
            return
        ids = np.isin(self._worlds, list(seeds)).nonzero()[0]
        row_seeds = [seeds[world] for world in self._worlds[ids].tolist()]
        self._seat.async_reset(ids, seed=row_seeds)
        self._steps[ids] = 0
        if isinstance(self._policy, RandomPolicy):
            for row, seed in zip(ids.tolist(), row_seeds, strict=True):
                self._policy.start(row, seed)

    def _answer(self, batch: Batch) -> None:
        steps, worlds = self._steps[batch.ids], self._worlds[batch.ids]
        over = self._recorder.observe(batch, steps)
        truncated = batch.truncated
        if self._limit is not None and count_nonzero(late := steps >= self._limit):
            # A world cannot go on without the agent that has had its steps, so it ends for all.
            cut = np.unique(worlds[late & ~over])
            stopped = np.isin(worlds, cut) & ~over
            truncated, over = truncated | late | stopped, over | stopped
            for world in cut.tolist():
                self._seat._quit(world)
        for row in over.nonzero()[0].tolist():
            flags = batch.terminated.item(row), truncated.item(row)
            self._ends[worlds.item(row)][batch.ids.item(row)] = flags
        if not over.all():
            going = batch[~over] if over.any() else batch
            ids = going.ids.copy()  # The batch is the policy's to change.
            answer = self._policy(going)
            self._seat.send(actions_of(answer), ids)
            self._recorder.note_answer(ids, steps[~over], answer)
            self._steps[ids] += 1

    def _finish(self, world: int) -> tuple[int, list[T]] | None:
        ends = self._ends.pop(world, {})
        # Any other interrupted episode stands as truncated: some seat has gone on to its next.
        seed, replay = self._seat._latest_episode(world)
        kept = [] if replay else sorted(row for row in ends if self._steps[row])
        for row in ends.keys() - kept:
            self._recorder.discard(row)
        if replay:
            self._schedule.interrupt(world)
            return None
        index, agents = self._schedule.finish(world), self._seat.agents
        return index, [
            self._recorder.finish(
                Ending(row, index, seed, self._steps.item(row), *ends[row], agents[row][1])
            )
            for row in kept
        ]
