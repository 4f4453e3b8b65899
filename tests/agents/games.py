"""Small multi-agent envs whose every value can be predicted, and plain loops over such envs."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from gymnasium import spaces

from tests.support.system import die

TWO_ROLES = {"stayer": ["a"], "others": ["b", "c"]}


class Comings:
    """In PettingZoo's parallel style. `a` stays throughout, `b` terminates on step 2, and `c` first
    appears in the result of step 3. Each action pays 1. An agent observes (step, sum of actions).
    """

    possible_agents = ("a", "b", "c")

    def __init__(self, length=5, fault=None, at=2):
        self.length, self.fault, self.at = length, fault, at
        self.log, self.given = [], None

    def observation_space(self, agent):
        return spaces.Box(0, 10**6, (2,), np.int64)

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.total = ["a", "b"], 0, 0
        self.given = seed, options
        self.steps = self.length or 2 + (seed or len(self.log)) % 5
        self.log.append("reset")
        return self._observe(self.agents), {agent: {"t": 0} for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.t, self.total = self.t + 1, self.total + sum(actions.values())
        self.log.append("".join(sorted(actions)))
        if self.t == self.at and self.fault and actions["a"] == 4:
            FAULTS[self.fault]()
        seen = self.agents + ["c"] * (self.t == 3 and self.steps > 3)
        terminated = {agent: agent == "b" and self.t == 2 for agent in seen}
        truncated = {agent: self.t == self.steps and not terminated[agent] for agent in seen}
        self.agents = [agent for agent in seen if not (terminated[agent] or truncated[agent])]
        infos = {agent: {"t": self.t} for agent in seen}
        return self._observe(seen), dict.fromkeys(actions, 1.0), terminated, truncated, infos

    def _observe(self, agents):
        return {agent: np.array([self.t, self.total]) for agent in agents}


def _throw():
    raise KeyError("level")


FAULTS = {
    "throw": _throw,
    "die": die,
    "freeze": lambda: threading.Event().wait(),
}


class Pair(Comings):
    """Two agents who both stay throughout."""

    possible_agents = ("a", "b")

    def step(self, actions):
        self.t, self.total = self.t + 1, self.total + sum(actions.values())
        self.log.append(dict(actions))
        if self.t == self.at and self.fault and actions["a"] == 4:
            FAULTS[self.fault]()
        both, over = self.possible_agents, self.t == self.steps
        self.agents = [] if over else list(both)
        return self._observe(both), dict.fromkeys(both, 1.0), dict.fromkeys(both, over), {}, {}


class Nim:
    """In RLlib's style, in turns. Whoever takes the last stone wins 1, and the other loses 1.

    Each move also pays the player who waits 0.25.
    """

    possible_agents = ("x", "o")
    observation_spaces = dict.fromkeys(
        possible_agents,
        spaces.Dict(stones=spaces.Discrete(20), action_mask=spaces.MultiBinary(3)),
    )
    action_spaces = dict.fromkeys(possible_agents, spaces.Discrete(3))

    def __init__(self, stones=None):
        self.start = stones

    def reset(self, *, seed=None, options=None):
        self.stones = self.start or 5 + (seed or 0) % 7
        return {"x": self._observe()}, {}

    def step(self, actions):
        ((mover, action),) = actions.items()
        assert action < self.stones
        other = "o" if mover == "x" else "x"
        self.stones -= int(action) + 1
        if self.stones:
            return {other: self._observe()}, {other: 0.25}, {}, {}, {}
        obs = dict.fromkeys(self.possible_agents, self._observe())
        return obs, {mover: 1.0, other: -1.0}, {"__all__": True}, {}, {}

    def _observe(self):
        return {"stones": self.stones, "action_mask": (np.arange(3) < self.stones).astype(np.int8)}


def zeros(batch):
    return np.zeros(len(batch), np.int64)


def in_threads(*functions):
    """Run each in a thread of its own, and return their results."""
    started = threading.Barrier(len(functions))

    def run(function):
        started.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as threads:
        return list(threads.map(run, functions))


def plain(value):
    """Nested lists, which `==` can compare."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return np.asarray(value).tolist()


def row_of(obs, row):
    return {k: row_of(v, row) for k, v in obs.items()} if isinstance(obs, dict) else obs[row]


class Diary:
    """Each agent's rows in one episode as (obs, reward, terminated, truncated).

    `choose(agent, obs, count)` gives the agent's action after its `count` earlier ones.
    """

    def __init__(self, choose):
        self.rows, self._choose = defaultdict(list), choose
        self._earned = defaultdict(float)

    def earn(self, rewards):
        for agent, reward in rewards.items():
            self._earned[agent] += reward

    def note(self, agent, obs, terminated=False, truncated=False):
        """Return the agent's action, unless it has ended."""
        reward = self._earned.pop(agent, 0.0) if self.rows[agent] else 0.0
        self.rows[agent].append((plain(obs), reward, bool(terminated), bool(truncated)))
        if terminated or truncated:
            return None
        return self._choose(agent, obs, len(self.rows[agent]) - 1)


def loop_over_dicts(env, seed, choose):
    """One episode of a parallel PettingZoo env or an RLlib-style env."""
    diary = Diary(choose)
    obs, terminated, truncated = env.reset(seed=seed)[0], {}, {}
    while True:
        actions = {}
        for agent, seen in obs.items():
            ends = [flags.get(agent) or flags.get("__all__") for flags in (terminated, truncated)]
            if (action := diary.note(agent, seen, *ends)) is not None:
                actions[agent] = action
        if not actions:
            return dict(diary.rows)
        obs, rewards, terminated, truncated, _ = env.step(actions)
        diary.earn(rewards)


def play_on_seats(pool, seeds, choose, threads):
    """One episode in each world of a pool without autoreset: each world's rows by agent."""
    diaries = [Diary(choose) for _ in seeds]
    seats = [pool.seat(role) for role in pool.roles]

    def answer(seat, batch):
        actions = {}
        for row, number in enumerate(batch.ids.tolist()):
            world, agent = seat.agents[number]
            diaries[world].earn({agent: batch.rewards[row]})
            ends = batch.terminated[row], batch.truncated[row]
            if (action := diaries[world].note(agent, row_of(batch.obs, row), *ends)) is not None:
                actions[number] = action
        seat.send(list(actions.values()), list(actions))

    def drive(*own):
        for seat in own:
            seat.async_reset(seed=[seeds[world] for world, _ in seat.agents])
        while busy := [seat for seat in own if len(seat._internals.finished_worlds()) < len(seeds)]:
            for seat in busy:
                answer(seat, seat.recv(timeout=None if threads else 0.01))

    if threads:
        in_threads(*(lambda seat=seat: drive(seat) for seat in seats))
    else:
        drive(*seats)
    return [dict(diary.rows) for diary in diaries]
