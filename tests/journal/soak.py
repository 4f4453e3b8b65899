"""Workers are killed at random under `on_error="replay"`, and each row is checked."""

import collections
import os
import random
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import gymnasium
import numpy as np
import psutil

import stepwell
from stepwell._pool.replay import rules as replay_rules
from stepwell._transport.status import Doing
from tests.support import inside
from tests.support.preloaded import preloaded_workers
from tests.support.system import kill

FIELDS = "obs", "step_obs", "rewards", "done", "interrupted", "episode_returns", "episode_lengths"
# Episode lengths, and whether the env can be copied.
KINDS = [(None, True), (5, True), (7, False)]
IN_STEP, IN_REPLAY = "in a step", "in a replayed step"
IN_START = "while a successor starts and restores"
MOMENTS = {
    **dict.fromkeys([Doing.STEPPING, Doing.AUTORESETTING, Doing.RESETTING], IN_STEP),
    Doing.SAVING: "in a checkpoint",
    Doing.WAITING: "between requests",
}


class Wander(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length: int | None, can_be_copied: bool) -> None:
        self.length, self.can_be_copied = length, can_be_copied

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.normal(size=1)
        self.handle = None if self.can_be_copied else (each for each in ())
        return self.x, {}

    def step(self, action):
        self.t, self.x = self.t + 1, 0.9 * self.x + (action + self.np_random.normal())
        return self.x, self.x.item(), self.t == self.length, False, {}


class SlowWander(Wander):
    """Sleeps, so that a kill often finds it at work, half changed, and at no cost in CPU."""

    def step(self, action):
        result = super().step(action)
        time.sleep(0.0005)
        return result

    def __getstate__(self):
        time.sleep(0.002)
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        time.sleep(0.002)


class Killer:
    """Kills a pool's one worker again and again, but leaves it the tries that it is promised."""

    def __init__(self, pool: stepwell.Pool) -> None:
        self.deaths: collections.Counter[str] = collections.Counter()
        self.rows_came, self._died = threading.Event(), threading.Event()
        self._links, self._critical = inside.links(pool), inside.lock(pool)
        self._latest, self._in_a_row = "", 0
        # A warning does not tell a replayed step from a new one, so this listens further in.
        dispatch = inside.dispatch(pool)
        self._replays = dispatch.recovery._under_way
        dispatch.on_loss = partial(self._on_loss, dispatch.on_loss)

    def _on_loss(self, pass_on, loss) -> None:
        moment = MOMENTS.get(loss.activity.doing, IN_START)
        is_replay = loss.activity.ticket in self._replays.get(loss.worker, ())
        self._latest = IN_REPLAY if moment == IN_STEP and is_replay else moment
        self.deaths[self._latest] += 1
        pass_on(loss)
        self._died.set()

    def run(self, kills: int) -> None:
        while self.deaths.total() < kills:
            self._died.clear()
            self._bide()
            while not self._died.is_set():  # A new warden may have yet to say who its worker is.
                with self._critical:
                    link = None if self._died.is_set() else self._links[0]
                    if link and (pid := link._process._process.pid):
                        with suppress(OSError):
                            kill(pid)
                self._died.wait(0.05)

    def _bide(self) -> None:
        self._in_a_row += 1
        if self._latest in ("", IN_STEP) or self._in_a_row > 3 or random.random() < 0.2:
            for _ in range(random.randint(2, 30)):
                self.rows_came.clear()
                self.rows_came.wait()
            self._in_a_row = 0
            time.sleep(random.uniform(0, 0.01))
        elif random.random() < 0.85:  # Or else while the successor starts.
            until = random.choice([{Doing.RESTORING, Doing.STEPPING}, {Doing.STEPPING}])
            while (link := self._links[0]) is None or link.status.read().doing not in until:
                time.sleep(0.003)
            time.sleep(random.uniform(0, 0.01))


@contextmanager
def replaying(envs: list) -> Iterator[stepwell.Pool]:
    with (
        stepwell.Pool(envs, seed=0, workers=1, on_error="replay", stall_after=None) as pool,
        warnings.catch_warnings(action="ignore"),
    ):
        yield pool


def megabytes(sizes: list[int]) -> str:
    return ", ".join(f"{sizes[i] / 1e6:.1f}" for i in (len(sizes) // 10, len(sizes) // 2, -1))


def many_kills(kills: int) -> list[list[str]]:
    often = {"LONGEST_REPLAY": 0.005, "_WORK_PER_CHECKPOINT": 3}  # So that kills meet checkpoints.
    sizes, caller, choices = [], psutil.Process(), np.random.default_rng(0)
    with (
        mock.patch.multiple(replay_rules, **often),
        preloaded_workers(),
        replaying([partial(SlowWander, *kind) for kind in KINDS]) as pool,
        stepwell.Pool(
            [partial(Wander, *kind) for kind in KINDS], seed=0, backend="inline"
        ) as plain,
    ):
        pool.reset(), plain.reset()
        killer, steps = Killer(pool), 0
        killing = threading.Thread(target=killer.run, args=[kills], daemon=True)
        killing.start()
        while killing.is_alive():
            actions = choices.integers(2, size=len(KINDS))
            seen, expected = pool.step(actions), plain.step(actions)
            for field in FIELDS:
                assert getattr(seen, field).tobytes() == getattr(expected, field).tobytes(), field
            killer.rows_came.set()
            steps += 1
            sizes += [caller.memory_info().rss] * (killer.deaths.total() - len(sizes))
    assert killer.deaths.total() == kills
    return [
        ["Kills", f"{kills:,}"],
        *([f"... {moment}", f"{count:,}"] for moment, count in killer.deaths.most_common()),
        ["Rows, all equal to those of a run with no fault", f"{steps * len(KINDS):,}"],
        ["Caller's MB after a tenth, half and all of the kills", megabytes(sizes)],
    ]


def long_episode(steps: int) -> list[list[str]]:
    """The worker is killed only at the end, so that its own growth would show."""
    plain, actions = Wander(None, True), np.array([[0], [1]])
    with replaying([partial(Wander, None, True)]) as pool:

        def step() -> None:
            action = random.getrandbits(1)
            seen, (obs, reward, *_) = pool.step(actions[action]), plain.step(action)
            assert (seen.obs.item(), seen.rewards.item()) == (obs.item(), reward)
            assert seen.episode_lengths.item() == plain.t

        pool.reset(seed=[0]), plain.reset(seed=0)
        (pid,) = pool.call(lambda env: os.getpid())
        sizes = {psutil.Process(): [], psutil.Process(pid): []}
        for _ in range(100):
            for _ in range(steps // 100):
                step()
            for process, samples in sizes.items():
                samples.append(process.memory_info().rss)
        process.kill()
        step()
    caller, worker = map(megabytes, sizes.values())
    return [
        ["Steps of one episode, then a kill, all rows equal", f"{steps:,}"],
        ["Caller's MB after a tenth, half and all of them", caller],
        ["Worker's MB", worker],
    ]
