"""`in_workers=True`: a player in each worker, which the caller uses as if they were one.

The caller hands out every episode, so it always knows which one an env that failed was playing.
A worker plays in slices of time. Between two it serves other requests, and it always has the next
slice asked for, so it never waits for the caller.
"""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple

import numpy as np

from stepwell._envs.internals import Outline
from stepwell._episodes.local_envs import LocalEnvs, LocalOutline
from stepwell._episodes.local_worlds import LocalWorlds
from stepwell._episodes.plan import Start
from stepwell._episodes.player import UNSEEN, Ending, Player, Recorder, T
from stepwell._episodes.policy import Policy
from stepwell._episodes.policy_copy import Copy, Original, Parcel
from stepwell._episodes.worlds import Part, PoolWorlds, Setback
from stepwell._errors import Closed
from stepwell._pool.calls import PendingCall, open_result
from stepwell._pool.faults import Fault
from stepwell._pool.loan import Loan, Share
from stepwell._system import monotonic
from stepwell._transport.status import Doing
from stepwell._values.pickling import Sealed, seal
from stepwell._values.spaces import Array
from stepwell._worker.runner import LocalRunner

# A slice is short where other views wait for the worker. It is long where there are many workers,
# so that together they take no more of the caller's time.
_SHARED_SLICE, _OWN_SLICE, _SLICE_PER_WORKER = 0.02, 0.25, 0.002
_SLICES_AHEAD = 2
_UNREPEATABLE = (
    "The episode's actions went with the worker, and the policy draws random numbers, so a further "
    "try would favour the episodes that go well. With in_workers=False the actions are repeated."
)
_runs = itertools.count()


class _Setup(NamedTuple):
    """What a worker needs to make its player, beside the policy."""

    make_recorder: Callable[[Outline], Recorder[Any]]
    limit: int | None
    outline: LocalOutline


class _Report(NamedTuple):
    """A worker's answer to a slice. It numbers the worlds from its own first."""

    ended: list[tuple[int, Fault | None, list[Any]]]  # A world, what went wrong, and the results.
    counts: list[Array]
    returns_if_nan: Array | None
    has_drawn: bool  # Whether the policy has drawn random numbers, if the caller has asked.


@dataclass(eq=False)
class _Host:
    """One worker, as the caller sees it."""

    share: Share
    playing: dict[int, Start] = field(default_factory=dict)  # By the worker's own worlds.
    slices: deque[PendingCall] = field(default_factory=deque)
    has_player: bool = False
    losses: int = 0


class PlayersInWorkers(Generic[T]):
    """Has the methods of a `Player`, but leaves the playing to one in each worker."""

    def __init__(
        self,
        worlds: PoolWorlds,
        policy: Policy | None,
        make_recorder: Callable[[Outline], Recorder[T]],
        limit: int | None,
    ) -> None:
        self._worlds, self._make_recorder, self._limit = worlds, make_recorder, limit
        self._run = next(_runs)
        self._loan = Loan(worlds.internals.base.driver, worlds.internals.base.scope)
        self._policy = None
        if policy is not None:
            seed, count = worlds.outline.origin.next_policy_seed(), worlds.outline.num_envs
            self._policy = Original(policy, seed, count, remote=self._loan.remote)
        self._loan.lend(worlds.internals.base.scope.all)
        self._hosts = [_Host(share) for share in self._loan.shares]
        self._own_slice = max(_OWN_SLICE, _SLICE_PER_WORKER * len(self._hosts))
        self._places = {
            world: (host, own)
            for host in self._hosts
            for own, world in enumerate(host.share.rows.ids.tolist())
        }
        self._answered: list[_Host] = []
        self._results: dict[int, list[T]] = {}  # By world.
        # By episode: a step that took its worker down. Only the same actions can make up for it.
        self._fatal_steps: dict[int, Fault] = {}

    def proceed(self, starts: Mapping[int, Start]) -> None:
        shares: dict[_Host, dict[int, Start]] = {host: {} for host in self._answered}
        for world, start in starts.items():
            host, own = self._places[world]
            shares.setdefault(host, {})[own] = host.playing[own] = start
        for host, own_starts in shares.items():
            if own_starts:
                self._post_slice(host, own_starts)
            while host.playing and len(host.slices) < _SLICES_AHEAD:
                self._post_slice(host, {})

    def _post_slice(self, host: _Host, starts: dict[int, Start]) -> None:
        remote, setup = self._loan.remote, None
        if not host.has_player:
            # A successor's copy must not repeat the numbers that the lost one drew.
            parcel = self._policy.parcel(host.share.rows.ids, host.losses) if self._policy else None
            outline = LocalOutline.of(self._worlds.outline, host.share)
            setup = parcel, Sealed(_Setup(self._make_recorder, self._limit, outline), remote=remote)
        has_tasks = any(start.task is not None for start in starts.values())
        sealed = seal(starts, "a task", remote=remote and has_tasks)
        seconds = self._own_slice if host.share.has_whole_worker else _SHARED_SLICE
        asks = any(start.number in self._fatal_steps for start in host.playing.values())
        play = partial(_play_slice, self._run, setup, sealed, seconds, asks)
        host.slices.append(self._loan.post(host.share, play))
        host.has_player = True

    def receive(self) -> list[Ending]:
        asked = [host for host in self._hosts if host.slices]
        self._loan.wait_for_any({host.share: host.slices[0] for host in asked})
        self._answered = [host for host in asked if host.slices[0].is_over()]
        return [ending for host in self._answered for ending in self._read(host)]

    def _read(self, host: _Host) -> list[Ending]:
        call, rows = host.slices.popleft(), host.share.rows
        if call.faults:
            return self._on_loss(host, next(iter(call.faults.values())))
        (result,) = call.results.values()
        report: _Report = open_result(result, rows.ids.item(0), "the policy")
        self._loan.count(host.share, *report.counts)
        if report.returns_if_nan is not None:
            self._loan.warn_of_nan(host.share, report.returns_if_nan)
        endings = []
        for own, fault, results in report.ended:
            world, start, setback = rows.ids.item(own), host.playing.pop(own), None
            if report.has_drawn and (fatal := self._fatal_steps.pop(start.number, None)):
                fatal = dataclasses.replace(fatal, headline=f"{fatal.headline}\n{_UNREPEATABLE}")
                setback = Setback.of(fatal, True, self._loan.error_of({world: fatal}))
                endings.append(self._without_steps(world, start, setback))
                continue
            if fault is not None:
                fault = dataclasses.replace(fault, culprit=rows.numbers.item(own))
                setback = Setback.of(fault, True, self._loan.fail([world], fault))
            self._results[world] = results
            endings.append(Ending(world, start, None, [], setback))
        return endings

    def _on_loss(self, host: _Host, fault: Fault) -> list[Ending]:
        """End the episodes of a worker that has died. The steps that it had recorded are lost."""
        ids, endings = host.share.rows.ids.tolist(), []
        error = self._loan.fail(ids, fault)
        for own, start in sorted(host.playing.items()):
            setback = self._worlds.setback(ids[own], error)
            if setback.blamed and fault.doing is Doing.STEPPING:
                self._fatal_steps[start.number] = fault
            endings.append(self._without_steps(ids[own], start, setback))
        host.playing, host.slices, host.has_player = {}, deque(), False
        host.losses += 1
        return endings

    def _without_steps(self, world: int, start: Start, setback: Setback) -> Ending:
        part = Part(world, UNSEEN, False, True, True, None)
        ending = Ending(world, start, self._worlds.seed_of(world, start), [part], setback)
        self._results[world] = [self._idle_recorder.finish(ending, part)]
        return ending

    @cached_property
    def _idle_recorder(self) -> Recorder[T]:
        return self._make_recorder(self._worlds.outline)

    def results(self, ending: Ending) -> list[T]:
        return self._results.pop(ending.world)

    def check_copies(self) -> None:
        """Raise if a copy of the policy has changed in a way that would be lost."""
        shares = [host.share for host in self._hosts if host.has_player and self._policy]
        calls = {share: self._loan.post(share, partial(_check, self._run)) for share in shares}
        for share, call in calls.items():
            self._loan.wait_for_any({share: call})
            for result in call.results.values():
                open_result(result, share.rows.ids.item(0), "the policy")

    def close(self) -> None:
        """Have the workers drop their copies of the policy."""
        with contextlib.suppress(Closed):
            for host in self._hosts:
                if host.has_player:
                    self._loan.post(host.share, partial(_forget, self._run))


# The rest runs in a worker.


def _play_slice(
    run: int,
    setup: tuple[Parcel | None, Sealed[_Setup]] | None,
    sealed_starts: Sealed[dict[int, Start]],
    seconds: float,
    asks_of_draws: bool,
    worker: LocalRunner,
    ticket: int,
) -> _Report | None:
    """Play for about `seconds`. Return None if an earlier slice has raised, which ends the run."""
    kept = worker.kept.pop(run, None)
    if setup is not None:
        kept = _make_player(worker, ticket, setup[0], setup[1].open())
    if kept is None:
        return None
    (worlds, player, policy), starts = kept, sealed_starts.open()
    ended, started = [], monotonic()
    worlds.envs.take_up(ticket)
    while starts or player.playing:
        player.proceed(starts)
        starts = {}
        for ending in player.receive():
            fault = ending.setback and worlds.faults[ending.world]
            ended.append((ending.world, fault, player.results(ending)))
        # An env that has ended idles until the caller hears of it, so it is told sooner.
        elapsed, idle = monotonic() - started, len(ended) / worlds.outline.num_envs
        if elapsed > (seconds / 5 if ended else seconds) or idle >= 0.25:
            break
    if policy is not None:
        policy.check_now_and_then()
    worker.kept[run], returns = kept, worlds.envs.returns
    has_drawn = asks_of_draws and policy is not None and policy.has_drawn()
    returns_if_nan = returns.copy() if np.isnan(returns).any() else None
    return _Report(ended, worlds.envs.take_counts(), returns_if_nan, has_drawn)


def _make_player(
    worker: LocalRunner, ticket: int, parcel: Parcel | None, setup: _Setup
) -> tuple[LocalWorlds, Player[Any], Copy | None]:
    outline, policy = setup.outline, parcel and Copy(parcel, is_renewed=False)
    worlds = LocalWorlds(LocalEnvs(worker, outline, ticket), outline)
    return worlds, Player(worlds, policy, setup.make_recorder(outline), setup.limit, None), policy


def _check(run: int, worker: LocalRunner, ticket: int) -> None:
    if kept := worker.kept.get(run):
        *_, policy = kept
        policy.changes()


def _forget(run: int, worker: LocalRunner, ticket: int) -> None:
    worker.kept.pop(run, None)
