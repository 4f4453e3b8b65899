"""The run behind `collect` and `evaluate`: which episodes are begun, tried again and given up."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, Generic

from stepwell._envs.base import Envs
from stepwell._envs.internals import Internals, Outline, internals
from stepwell._episodes.in_workers import PlayersInWorkers
from stepwell._episodes.plan import Plan, Start
from stepwell._episodes.player import Ending, Player, Recorder, T
from stepwell._episodes.policy import Policy
from stepwell._episodes.schedule import Schedule
from stepwell._episodes.tasks import NOT_YET
from stepwell._episodes.worlds import PoolWorlds, options_of, worlds_of
from stepwell._errors import EnvError

MOST_TRIES = 4
_MOST_NAMED = 8


@dataclass(frozen=True)
class Rules:
    """How episodes are played. The values have been checked."""

    max_episode_steps: int | None
    records_failures: bool
    min_batch: int | None
    in_workers: bool
    make_player: Callable[..., Player[Any]] = Player  # Unless `in_workers`.
    may_begin: Callable[[], bool] = lambda: True  # If false, the player must wake once it is true.


class Run(Generic[T]):
    def __init__(
        self,
        envs: Envs,
        policy: Policy | None,
        make_recorder: Callable[[Outline], Recorder[T]],
        indices: Iterable[int],
        plan: Plan,
        rules: Rules,
    ) -> None:
        self._worlds = worlds = worlds_of(envs)
        self._rules = rules
        self._player: Player[T] | PlayersInWorkers[T]
        limit = rules.max_episode_steps
        if rules.in_workers:
            assert isinstance(worlds, PoolWorlds)
            self._player = PlayersInWorkers(worlds, policy, make_recorder, limit)
        else:
            recorder = make_recorder(worlds.outline)
            self._player = rules.make_player(worlds, policy, recorder, limit, rules.min_batch)
        self._schedule = _schedule(internals(envs), set(worlds.world_of), indices, plan)
        self._playing: dict[int, Start] = {}  # By world.
        self._failures: Counter[int] = Counter()  # Of the episodes that are being tried again.
        self._again: set[int] = set()  # The worlds whose episode gets another try.
        self._begun: set[int] = set()  # The worlds that have had an episode.
        self._waiting: list[int] = []  # The worlds whose next episode cannot begin yet.

    def play(self) -> Generator[tuple[int, list[T]], None, None]:
        """Yield each episode as it ends: its index, and a result for each row that took part.

        However the run ends, the envs work again after a reset.
        """
        later_seeds = self._later_seeds()
        try:
            self._proceed(dict.fromkeys(self._worlds.world_of))
            while self._playing or self._waiting:
                endings = self._receive()
                standing = [ending for ending in endings if ending.setback is None]
                try:
                    if len(standing) < len(endings):
                        standing += self._settle([ending for ending in endings if ending.setback])
                    self._proceed([ending.world for ending in endings])
                finally:  # An error loses none of the episodes that ended beside it.
                    for ending in standing:
                        self._failures.pop(ending.start.number, None)
                        yield ending.start.number, self._player.results(ending)
            if isinstance(self._player, PlayersInWorkers):
                self._player.check_copies()
        finally:
            self._player.close()
            self._leave_no_trace(later_seeds)

    def _later_seeds(self) -> list[int]:
        base = self._worlds.internals.base
        return base.driver.later_seeds.draw(base.scope, base.origin.seed)

    def _leave_no_trace(self, later_seeds: list[int]) -> None:
        """Seed the envs' next resets, so that later episodes do not depend on this run's seeds."""
        base = self._worlds.internals.base
        if self._worlds.takes_seeds:
            # Workers that play by themselves take over all envs, whether these play or not.
            worlds = self._worlds.world_of if self._rules.in_workers else self._begun
            seeds = {world: later_seeds[world] for world in worlds}
            base.driver.later_seeds.give(base.scope, seeds, ends=not self._worlds.internals.seat)

    def _receive(self) -> list[Ending]:
        try:
            return self._player.receive()
        except Exception as error:
            error.add_note(self._tell(self._playing))
            raise

    def _proceed(self, free: Iterable[int]) -> None:
        starts, free = {}, [*self._waiting, *free]
        self._waiting = []
        for world in free:
            if world in self._again:
                self._again.remove(world)
                starts[world] = self._playing[world]
                continue
            self._playing.pop(world, None)
            start = self._schedule.take(world) if self._rules.may_begin() else NOT_YET
            if start is NOT_YET:
                self._waiting.append(world)
            elif start is not None:
                if start.task is not None:  # The episode keeps this copy.
                    start = start._replace(task=options_of(start))
                self._playing[world] = starts[world] = start
                self._begun.add(world)
        try:
            self._player.proceed(starts)
        except Exception as error:
            error.add_note(self._tell(self._playing))
            raise

    def _settle(self, failed: list[Ending]) -> list[Ending]:
        """Note the episodes that get another try. Return the others, or raise for them."""
        given_up: list[Ending] = []
        for ending in reversed(failed):
            assert ending.setback is not None
            index, blamed, error = ending.start.number, ending.setback.blamed, ending.setback.error
            self._failures[index] += blamed
            if error is None:
                is_final = self._failures[index] >= MOST_TRIES
            else:
                is_final = blamed or not self._rules.records_failures
            if is_final:
                given_up.insert(0, ending)
            else:
                self._player.results(ending)
                self._again.add(ending.world)
        if given_up and not self._rules.records_failures:
            raise self._error(given_up)
        return given_up

    def _error(self, given_up: list[Ending]) -> EnvError:
        setbacks = {ending.world: ending.setback for ending in given_up if ending.setback}
        world, first = next(iter(setbacks.items()))
        error = first.error or EnvError(
            f"episode {self._playing[world].number} was interrupted {MOST_TRIES} times, and is not "
            f"played again. The last time, {first.text}",
            self._worlds.rows_of(world),
        )
        blamed = [world for world, setback in setbacks.items() if setback.blamed]
        headlines, *details = str(error).split("\n\n", 1)
        advice = 'To keep such episodes and play the rest, pass on_failure="record".'
        headlines = "\n".join([headlines, self._tell(blamed or setbacks), advice])
        error.args = ("\n\n".join([headlines, *details]),)
        return error

    def _tell(self, worlds: Iterable[int]) -> str:
        """Say which episodes these worlds are playing."""
        place = "World" if self._worlds.outline.agents else "Env"
        lines, listed = [], sorted(worlds)
        for world in listed[:_MOST_NAMED]:
            start = self._playing[world]
            seed = f"seed {start.seed}" if self._worlds.takes_seeds else "no seed"
            task = "" if start.task is None else f" and task {start.task!r:.200}"
            lines.append(f"{place} {world} was playing episode {start.number}, with {seed}{task}.")
        if len(listed) > _MOST_NAMED:
            lines.append(f"And {len(listed) - _MOST_NAMED} more.")
        return "\n".join(lines)


def _schedule(envs: Internals, own: set[int], indices: Iterable[int], plan: Plan) -> Schedule:
    """Let any free world play the next episode, except in two cases.

    In a list of envs, a group keeps to one env. On a seat each episode has a fixed world, so that
    all seats of a pool play the same ones.
    """
    is_list = envs.origin.is_list
    if not is_list and not envs.seat:
        return Schedule(plan.starts(indices), None)
    count = envs.base.num_envs

    def home(index: int) -> int:
        return (plan.group_of(index) if is_list else index) % count

    return Schedule(plan.starts(index for index in indices if home(index) in own), home)
