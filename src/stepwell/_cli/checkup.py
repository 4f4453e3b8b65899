"""The trials behind `stepwell check`. The env runs only in workers, and under time limits."""

import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import data_equivalence
from rich.filesize import decimal

from stepwell._bench.probes import global_states, memory_in_use
from stepwell._cli.loading import building
from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._envs.pool import Pool
from stepwell._episodes.collect import collect
from stepwell._episodes.evaluate import evaluate
from stepwell._episodes.policy import Policy
from stepwell._episodes.rollouts import rollouts
from stepwell._errors import EnvError, EnvTimeout, UsageError
from stepwell._pool.faults import NAN_IS_TOLD_ONCE
from stepwell._store.episode import Episode
from stepwell._system import monotonic
from stepwell._values.spaces import Layout, Leaf

_FEWEST_EPISODES, _MOST_EPISODES = 2, 50
_WINDOWS, _WINDOW_STEPS, _WINDOW_SECONDS = 5, 2000, 0.4
_LEAST_LEAK = 2**18  # Bytes over all windows. An allocator's own growth stays below this.
_OWN_GENERATOR = "Call super().reset(seed=seed) in reset(), and draw only from self.np_random"


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    message: str
    fix: str | None = None
    detail: str | None = None  # The worker's traceback.


@dataclass(frozen=True)
class Checkup:
    name: str
    env: str | Callable[..., Any]
    env_kwargs: Mapping[str, Any]
    policy: Policy | None
    max_episode_steps: int
    timeout: float

    def findings(self) -> Iterator[Finding]:
        """One per check, but none after an error of the env."""
        started = monotonic()
        try:
            with building(self.name):
                pool = self._pool(2, workers=2)
        except EnvError as error:
            yield _broken("build", "It cannot be built in a worker", error)
            return
        with pool, warnings.catch_warnings():
            warnings.filterwarnings("ignore", f".*{NAN_IS_TOLD_ONCE}")  # It is a finding.
            seconds = monotonic() - started
            yield Finding("build", "ok", f"It is built in a worker, in {seconds:.1f} s.")
            try:
                yield from self._examine(pool)
            except EnvError as error:
                yield _broken_at_play(error)

    def _examine(self, pool: Pool) -> Iterator[Finding]:
        env, layout = pool.view([0]), Layout(pool.observation_space)
        episodes = self._play(env, self._enough_episodes(pool))
        drawn = self._generators_drawn_from(env)
        yield _check_spaces(layout, episodes)
        yield _check_rewards(episodes)
        yield (seeding := self._check_seed(pool, episodes))
        yield _check_globals(drawn)
        if seeding.status == "ok":
            yield self._check_neighbours(layout, episodes)
        else:
            yield Finding("neighbours", "skipped", "This needs episodes that a seed reproduces.")
        yield self._check_snapshot(pool, len(episodes[0]) // 2)
        # In a new worker: the memory that a snapshot has freed would take up a leak unseen.
        with self._pool(1) as fresh:
            self._play(fresh, 1)
            yield from self._check_memory_and_cost(fresh)

    def _pool(self, num_envs: int, **options: Any) -> Pool:
        limits: dict[str, Any] = {
            f"{kind}_timeout": self.timeout for kind in ("step", "reset", "call")
        }
        options |= {"env_kwargs": self.env_kwargs, "backend": "process", "stall_after": None}
        return Pool(self.env, num_envs, **limits, **options)

    def _play(self, envs: Envs, count: int) -> Sequence[Episode]:
        seed = 0 if internals(envs).origin.source.takes_seeds else None
        limit = self.max_episode_steps
        return collect(envs, self.policy, episodes=count, seed=seed, max_episode_steps=limit)

    def _enough_episodes(self, pool: Pool) -> int:
        """Short episodes show little each. Both envs play, so that they keep the same past."""
        length = max(len(self._play(pool.view([i]), 1)[0]) for i in (0, 1))
        return min(max(_FEWEST_EPISODES, self.max_episode_steps // length), _MOST_EPISODES)

    def _generators_drawn_from(self, env: Envs) -> list[str]:
        env.reset()  # The pool itself renews the global generators here, after seeded episodes.
        (before,) = env.call(global_states)
        next(rollouts(env, self.policy, steps=self.max_episode_steps))
        (after,) = env.call(global_states)
        return [name for name, state in before.items() if after[name] != state]

    def _check_seed(self, pool: Pool, episodes: Sequence[Episode]) -> Finding:
        if not internals(pool).origin.source.takes_seeds:
            return Finding("seed", "skipped", "It takes a seed when it is built, not at a reset.")
        layout = Layout(pool.observation_space)
        again = _difference(layout, episodes, self._play(pool.view([0]), len(episodes)))
        elsewhere = _difference(layout, episodes, self._play(pool.view([1]), len(episodes)))
        if not again and not elsewhere:
            return Finding("seed", "ok", "A seed reproduces an episode, in another process too.")
        if not elsewhere:
            fix = "Something outlasts an episode. Make reset() set all of the env's state anew."
        elif not again:
            fix = "Draw nothing at random in the constructor, and rely on no id or address."
        else:
            fix = f"{_OWN_GENERATOR}, not from a clock or a generator of your own."
        where = "when it is played again" if again else "in another process"
        message = f"The same seed and actions give another episode {where}: {again or elsewhere}."
        return Finding("seed", "failed", message, fix)

    def _check_neighbours(self, layout: Layout, alone: Sequence[Episode]) -> Finding:
        fix = "Keep no state in a class or a module, or give each env a process: workers=num_envs."
        try:
            with self._pool(2, workers=1) as pool:
                difference = _difference(layout, alone, self._play(pool, len(alone)))
        except EnvError as error:
            message = f"Two of them cannot run in one process: {_headline(error)}"
            return Finding("neighbours", "warning", message, fix)
        if not difference:
            return Finding("neighbours", "ok", "Two of them in one process leave each other alone.")
        message = f"Two of them in one process disturb each other: {difference}."
        return Finding("neighbours", "warning", message, fix)

    def _check_snapshot(self, pool: Pool, steps: int) -> Finding:
        if not internals(pool).origin.source.takes_seeds:
            return Finding("snapshot", "skipped", "EnvPool gives no access to its envs' state.")
        message, tip = "A copy of it has the same future in another process.", None
        try:
            difference = self._futures_differ(pool, steps)
        except UsageError as refusal:
            reason = str(refusal).partition(": ")[2].rpartition(". ")[0]
            message = f"{reason}, but playing it again gives the same future."
            tip = "For snapshots, pass journal=True to the pool, or give the env a __getstate__."
            with self._pool(2, workers=2, journal=True) as pool:
                difference = self._futures_differ(pool, steps)
        if not difference:
            return Finding("snapshot", "ok", message, tip)
        fix = "Keep all state in the env's attributes, and none in a class, a module or a clock."
        message = f"Restored in another process, it has another future: {difference}."
        return Finding("snapshot", "warning", message, fix)

    def _futures_differ(self, pool: Pool, steps: int) -> str | None:
        envs = pool.view([0]), pool.view([1])
        next(rollouts(envs[0], self.policy, steps=max(steps, 1)))
        saved = envs[0].snapshot()
        try:
            envs[1].restore(saved)
        except EnvError as error:
            return _headline(error).rstrip(".")
        steps, layout = self.max_episode_steps, Layout(pool.observation_space)
        futures = (
            next(rollouts(env, self.policy, steps=steps, seed=0, reset=False)) for env in envs
        )
        columns = ([*layout.split(each.next_obs, "obs"), each.rewards] for each in futures)
        if found := _first_difference(layout, *columns):
            return f"{found[0]} differs at step {found[1] + 1} from there"
        return None

    def _check_memory_and_cost(self, pool: Pool) -> Iterator[Finding]:
        env, before = pool.view([0]), pool.stats()
        sizes, steps, resets = [], [], 0
        for _ in range(_WINDOWS):
            count, until = 0, monotonic() + _WINDOW_SECONDS
            while not count or (count < _WINDOW_STEPS and monotonic() < until):
                played = evaluate(
                    env, self.policy, episodes=1, max_episode_steps=self.max_episode_steps
                )
                count, resets = count + int(played.lengths[0]), resets + 1
            steps.append(count)
            sizes += env.call(memory_in_use)
        yield _check_memory(sizes, sum(steps[1:]))
        after = pool.stats()
        step = (after.step_seconds[0] - before.step_seconds[0]) / sum(steps)
        yield _check_cost(step, (after.reset_seconds[0] - before.reset_seconds[0]) / resets)


def _headline(error: EnvError) -> str:
    return str(error).splitlines()[0].rstrip(".") + "."


def _broken(check: str, what: str, error: EnvError) -> Finding:
    fix = "Mend the error. The place is shown below."
    if isinstance(error, EnvTimeout):
        fix = "Find out what it waits for at the place below. If it is only slow, raise --timeout."
    detail = str(error).partition("\n\n")[2] or None
    if detail is None:
        fix = "Run it under a debugger: stepwell run ENV --backend inline."
    return Finding(check, "failed", f"{what}: {_headline(error)}", fix, detail)


def _broken_at_play(error: EnvError) -> Finding:
    cause = error.__cause__
    # The pool's own check of an observation names it so.
    if isinstance(cause, ValueError) and re.match(r"obs(\[.*\])? (has|must be) ", str(cause)):
        return _misfit(str(cause))
    return _broken("play", "It fails while it is played", error)


def _misfit(how: str) -> Finding:
    fix = "Return what observation_space declares, or declare what the env returns."
    return Finding("spaces", "failed", f"An observation does not match its space: {how}.", fix)


def _check_spaces(layout: Layout, episodes: Sequence[Episode]) -> Finding:
    for episode in episodes:
        for leaf, column in zip(layout.leaves, layout.split(episode.obs, "obs"), strict=True):
            for step, value in enumerate(column):
                if not leaf.space.contains(value if leaf.pickled else np.asarray(value)):
                    return _misfit(f"{_moment(step)}, {_describe_misfit(leaf, value)}")
    count = sum(len(episode) + 1 for episode in episodes)
    return Finding("spaces", "ok", f"All {count:,} observations match their space.")


def _check_rewards(episodes: Sequence[Episode]) -> Finding:
    for episode in episodes:
        for step, reward in enumerate(episode.rewards, 1):
            if not np.isfinite(reward).all():
                fix = "Look for a division by zero, or a simulation that has blown up."
                return Finding("rewards", "failed", f"The reward is {reward} {_moment(step)}.", fix)
    return Finding("rewards", "ok", f"All {sum(map(len, episodes)):,} rewards are finite.")


def _describe_misfit(leaf: Leaf, value: Any) -> str:
    label, space = leaf.label("obs"), leaf.space
    if not isinstance(space, Box):
        return f"{label} is {value if leaf.pickled else value.tolist()!r:.60}, outside {space}"
    place = tuple(np.argwhere(~((value >= space.low) & (value <= space.high)))[0].tolist())
    label += str(list(place)) if place else ""
    return f"{label} is {value[place]!s}, outside {space.low[place]!s} to {space.high[place]!s}"


def _moment(step: int) -> str:
    return f"at step {step}" if step else "at the reset"


def _difference(layout: Layout, these: Sequence[Episode], those: Sequence[Episode]) -> str | None:
    """Where two runs first part. Infos are left out: they may hold times."""
    for this, that in zip(these, those, strict=True):
        ours, theirs = (
            [*layout.split(each.obs, "obs"), np.append(0.0, each.rewards)] for each in (this, that)
        )
        if found := _first_difference(layout, ours, theirs):
            return f"{found[0]} differs {_moment(found[1])}"
        if (len(this), this.terminated) != (len(that), that.terminated):
            return f"one of the two terminates or is cut off {_moment(min(len(this), len(that)))}"
    return None


def _first_difference(layout: Layout, ours: list[Any], theirs: list[Any]) -> tuple[str, int] | None:
    """Of two runs' columns, which are the observation's leaves and then the rewards."""
    labels = [leaf.label("obs") for leaf in layout.leaves] + ["the reward"]
    for step in range(min(len(ours[0]), len(theirs[0]))):
        for label, our, their in zip(labels, ours, theirs, strict=True):
            if not _equal(our[step], their[step]):
                return label, step
    return None


def _equal(this: Any, that: Any) -> bool:
    # Pickles settle NaN, and objects that do not define equality.
    return pickle.dumps(this) == pickle.dumps(that) or data_equivalence(this, that, exact=True)


def _check_globals(drawn: list[str]) -> Finding:
    if not drawn:
        return Finding("generators", "ok", "It draws from no global generator.")
    message = f"It draws from {' and '.join(drawn)}, of which a pool gives each env its own."
    return Finding("generators", "ok", message)


def _check_memory(sizes: list[int], steps: int) -> Finding:
    if not sizes[0]:
        return Finding("memory", "skipped", "It cannot be measured on this system.")
    growth = sizes[-1] - sizes[0]
    if growth < _LEAST_LEAK or any(later <= earlier for earlier, later in pairwise(sizes)):
        return Finding("memory", "ok", f"Its memory does not keep growing over {steps:,} steps.")
    message = f"Its memory grows by {decimal(growth // steps)} a step, across episodes."
    fix = "Look for a list, a cache or a native object that reset() does not clear."
    return Finding("memory", "warning", message, fix)


def _check_cost(step: float, reset: float) -> Finding:
    advice = None
    if reset > max(20 * step, 0.002):
        advice = "In lockstep all envs wait for each reset: use recv(n) with n below num_envs."
    elif step < 20e-6:
        advice = "A call to the pool costs more than such a step: use 32 or more envs per worker."
    message = f"A step takes {_duration(step)}, and a reset {_duration(reset)}."
    return Finding("cost", "ok", message, advice)


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{float(f'{seconds * scale:.2g}'):g} {unit}"
