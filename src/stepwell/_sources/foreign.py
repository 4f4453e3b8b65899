"""Recognises what a factory returned, and gives it Gymnasium's interface."""

from typing import Any

import gymnasium
from gymnasium import Space

from stepwell._engines.python.roster import Env
from stepwell._errors import SeveralAgents, UsageError
from stepwell._sources.dm_env import DmEnv, is_dm_env
from stepwell._sources.gem import GemEnv, is_gem
from stepwell._sources.kaggle_env import is_game
from stepwell._sources.kaggle_trainer import (
    KaggleGymEnv,
    from_trainer,
    learner_held_by,
    learner_of_trainer,
)
from stepwell._sources.multi_agent import has_several_agents
from stepwell._sources.old_gym import OldGymEnv
from stepwell._sources.openenv import from_openenv, is_openenv
from stepwell._sources.proxy import class_names
from stepwell._sources.textarena import TextArenaEnv, is_textarena
from stepwell._values.spaces import ObjectSpace


def as_gymnasium(made: Any) -> Env:
    if has_several_agents(made):
        raise SeveralAgents(
            f"the factory returned {made!r:.80}, which is an env of several agents. "
            "Use a MultiAgentPool."
        )
    if isinstance(made, gymnasium.Env):
        return made
    if learner := learner_of_trainer(made):
        return from_trainer(made, learner)
    _check_is_one_env(made)
    if is_gem(made):
        return GemEnv(made)
    if is_textarena(made):
        return TextArenaEnv(made)
    if is_openenv(made):
        return from_openenv(made)
    if is_dm_env(made):
        return DmEnv(made)
    learner = learner_held_by(made)
    return KaggleGymEnv(made, learner) if learner else OldGymEnv(made)


def _check_is_one_env(made: Any) -> None:
    if isinstance(made, type):
        problem = "a class and not an env. Call it, or pass the class itself as the factory"
    elif not all(callable(getattr(made, name, None)) for name in ("reset", "step")):
        problem = (
            "not an env. It must return a Gymnasium env, an old Gym env, a dm_env, "
            "a Kaggle trainer, or an env of GEM, TextArena or OpenEnv"
        )
    elif is_game(made):
        problem = "a whole Kaggle game. Return its trainer, such as game.train([None, 'random'])"
    elif any("VectorEnv" in class_names(made, library) for library in ("gymnasium", "gym")):
        problem = "a vector env. Return one env, and give the pool num_envs"
    else:
        return
    raise UsageError(f"the factory returned {made!r:.80}, which is {problem}.")


def with_spaces(
    env: Env, observation_space: Space[Any] | None, action_space: Space[Any] | None
) -> Env:
    """Put the given spaces in place of the env's own, and `ObjectSpace` where it has none."""
    spaces = {"observation_space": observation_space, "action_space": action_space}
    if any(space is not None for space in spaces.values()):
        env = gymnasium.Wrapper(env)  # The env itself may rely on the spaces that it declared.
    for name, space in spaces.items():
        if space is not None:
            setattr(env, name, space)
        elif getattr(env, name, None) is None:
            setattr(env, name, ObjectSpace())
        elif not isinstance(getattr(env, name), Space):
            raise UsageError(
                f"its {name} is {getattr(env, name)!r:.80}, which is not a Gymnasium space. "
                f"Pass {name}= to the pool."
            )
    return env
