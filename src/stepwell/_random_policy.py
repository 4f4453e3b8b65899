"""The policy behind `policy=None`: legal actions that follow from each episode's seed alone."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from stepwell._batch import Batch, columns_of, infos_of
from stepwell._envs.internals import Outline
from stepwell._errors import UsageError
from stepwell._seeding import derive_seed
from stepwell._sources.kaggle_env import GAME_KEY
from stepwell._sources.proxy import own_random_actions
from stepwell._sources.text import TEXT_KEY
from stepwell._values.spaces import Array, Layout, ObjectSpace, object_column

# Actions are drawn this many steps ahead. A change gives other episodes for the same seed.
_AHEAD = 64
_MASK = "action_mask"


class _Sampler(NamedTuple):
    layout: Layout
    ahead: list[Space[Any]]  # For each leaf, the space of many steps' actions.

    @classmethod
    def of(cls, space: Space[Any]) -> "_Sampler":
        layout = Layout(copy.deepcopy(space))  # Sampling seeds the space.
        ahead = [batch_space(leaf.space, _AHEAD) for leaf in layout.leaves]
        for each in ahead:
            each.seed(0)  # It may have inherited a generator of another kind than PCG64.
        return cls(layout, ahead)


class RandomPolicy:
    def __init__(self, envs: Outline) -> None:
        self._envs = envs
        has_agent = GAME_KEY in envs.metadata or TEXT_KEY in envs.metadata
        self._by_game = has_agent and isinstance(envs.action_space, ObjectSpace)
        self._seeds = [0] * envs.num_envs
        self._steps = np.zeros(envs.num_envs, np.int64)
        self._generators: dict[int, np.random.Generator] = {}
        self._layout = Layout(envs.action_space)
        self._obs_layout = Layout(envs.observation_space)
        if self._by_game:
            return
        if any(isinstance(leaf.space, ObjectSpace) for leaf in self._layout.leaves):
            raise UsageError(
                "these envs declare no action space, so there is nothing to sample actions from. "
                "Pass a policy, or give the pool an action_space."
            )
        self._usual = _Sampler.of(envs.action_space)
        self._own = {env: _Sampler.of(space) for env, space in envs.own_action_spaces.items()}
        self._drawn = [
            np.empty((envs.num_envs, _AHEAD, *leaf.shape), leaf.dtype)
            for leaf in self._layout.leaves
        ]

    def start(self, env: int, seed: int) -> None:
        """Begin an episode."""
        if agents := self._envs.agents:  # Those of a world share its seed.
            seed = derive_seed(seed, f"agent {agents[env][1]}")
        self._seeds[env], self._steps[env] = seed, 0
        self._generators.pop(env, None)
        if not self._by_game:
            self._draw_ahead(env)

    def __call__(self, batch: Batch) -> Any:
        ids = batch.ids
        if self._by_game:
            return self._ask_games(ids)
        steps = self._steps[ids]
        self._steps[ids] = steps + 1
        places = steps % _AHEAD
        columns = [drawn[ids, places] for drawn in self._drawn]
        for env in ids[places == _AHEAD - 1].tolist():
            self._draw_ahead(env)
        for row, mask in enumerate(self._masks(batch)):
            if mask is not None:
                self._obey(mask, int(ids[row]), columns, row)
        return self._layout.join(columns)

    def _ask_games(self, ids: Array) -> list[Any]:
        """Return what each game's own random agent would play. Only workers have its library."""
        # A seat's call runs once in each world, and so must serve all of that world's rows.
        agents = self._envs.agents
        places = [agents[env] if agents else (env, 0) for env in ids.tolist()]
        seeds: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for env, (world, agent) in zip(ids.tolist(), places, strict=True):
            seeds[world][int(agent)] = int(self._generator(env).integers(2**31))
        calls = [partial(own_random_actions, seeds[world]) for world, _ in places]
        answers = self._envs.apply(calls, ids, "the game's random agent")
        return [answer[int(agent)] for answer, (_, agent) in zip(answers, places, strict=True)]

    def _draw_ahead(self, env: int) -> None:
        ahead = self._own.get(env, self._usual).ahead
        for place, (space, drawn) in enumerate(zip(ahead, self._drawn, strict=True)):
            # Derived, or the actions would repeat the numbers that the env itself draws.
            label = f"actions {place} {self._steps.item(env)}"
            if drawn.dtype.kind == "O":
                space.seed(derive_seed(self._seeds[env], label))
                drawn[env] = object_column(space.sample())
            else:
                _reseed(space.np_random, self._seeds[env], label)
                drawn[env] = space.sample()

    def _generator(self, env: int) -> np.random.Generator:
        if env not in self._generators:
            self._generators[env] = np.random.default_rng(derive_seed(self._seeds[env], "actions"))
        return self._generators[env]

    def _masks(self, batch: Batch) -> Sequence[Any]:
        """Return each row's mask or None. The list is empty if no row can have one."""
        layout = self._obs_layout
        if isinstance(layout.space, spaces.Dict) and _MASK in layout.space.spaces:
            return [obs[_MASK] for obs in layout.rows(columns_of(batch), len(batch))]
        columns = infos_of(batch).columns()
        if columns is not None:
            return list(columns.get(_MASK, ()))
        return [info.get(_MASK) for info in batch.infos]

    def _obey(self, mask: Any, env: int, columns: list[Array], row: int) -> None:
        layout = self._own.get(env, self._usual).layout
        try:
            parts = layout.split(mask, _MASK)
            for leaf, column, part in zip(layout.leaves, columns, parts, strict=True):
                if part is not None:
                    column[row] = _sample_legal(leaf.space, part, self._generator(env))
        except Exception as error:  # Gymnasium checks masks by assertions.
            raise UsageError(
                f"the {_MASK} of env {env} does not fit the action space {layout.space} "
                f"({error}). Mend the mask, or pass a policy."
            ) from None


def _reseed(generator: np.random.Generator, seed: int, label: str) -> None:
    """Seed a generator in place. A new one would cost more than several steps of a small env."""
    digest = hashlib.sha256(f"{seed}/{label}".encode()).digest()
    state = {"state": int.from_bytes(digest[:16]), "inc": int.from_bytes(digest[16:]) | 1}
    generator.bit_generator.state = {
        "bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0
    }  # fmt: skip


def _sample_legal(space: Space[Any], mask: Any, generator: np.random.Generator) -> Any:
    if isinstance(space, spaces.Discrete):
        return space.start + _choose(mask, int(space.n), generator)
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        if np.ndim(mask[0]) == 0:  # All parts, end to end.
            mask = np.split(np.asarray(mask), space.nvec.cumsum()[:-1])
        sizes = space.nvec.tolist()
        return space.start + [_choose(m, n, generator) for m, n in zip(mask, sizes, strict=True)]
    space.seed(int(generator.integers(2**31)))
    return space.sample(mask=mask)


def _choose(mask: Any, size: int, generator: np.random.Generator) -> int:
    """Draw a legal action. If there is none this gives the first, as Gymnasium does."""
    mask = np.asarray(mask)
    if mask.shape != (size,):
        raise ValueError(f"it has shape {mask.shape} for {size} actions")
    (legal,) = mask.nonzero()
    return int(legal[int(generator.random() * len(legal))]) if len(legal) else 0
