"""Plays a stored episode again in order to render it.

A store may come from anybody, so it never chooses what code runs. An id that names a module,
and kwargs that could be a path or a program, are used only when typed on the command line.
"""

import contextlib
import os
import re
from collections.abc import Container, Iterator, Mapping
from ctypes.util import find_library
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from stepwell._cli.loading import building, load_env
from stepwell._envs.base import Envs
from stepwell._envs.pool import Pool
from stepwell._errors import UsageError
from stepwell._sources.compiled import PREFIX
from stepwell._sources.proxy import takes_keyword
from stepwell._store.episode import Episode
from stepwell._store.manifest import Manifest
from stepwell._values.spaces import Array, Layout

_WORD = re.compile(r"[\w-]*", re.ASCII)
_ATARI_ID = re.compile(r"ALE/\w+-v\d+", re.ASCII)
# Libraries that register their ids when they are imported, by how those ids begin.
_MODULES = {"MiniGrid": "minigrid", "BabyAI": "minigrid"}
_NAME_THE_ENV = "Name the env yourself, as it was played: --env ID or --env module:factory."


class NotReplayable(UsageError):
    """The store alone does not say, or may not say, what to replay an episode on."""


class Choice(NamedTuple):
    name: str
    kwargs: dict[str, Any]


def choose_env(
    episode: Episode, manifest: Manifest | None, env: str | None, kwargs: dict[str, Any] | None
) -> Choice:
    """`env` and `kwargs` are from the command line, and take the place of the stored ones."""
    if episode.agent is not None or episode.seed is None:
        lack = "the other agents' actions" if episode.agent is not None else "a seed"
        raise NotReplayable(
            f"episode {episode.index} has no images, and cannot be replayed without {lack}."
        )
    stored_id, stored_kwargs = manifest.env_of(episode.index) if manifest else (None, {})
    if stored_id and stored_id.startswith(PREFIX):  # Gymnasium's env plays the same, and renders.
        stored_id = stored_id.removeprefix(PREFIX)
        stored_kwargs.pop("compiled", None)
    if env is None:
        if stored_id is None:
            raise NotReplayable(
                f"episode {episode.index} has no images, and its env has no id. {_NAME_THE_ENV}"
            )
        env = _known_id(stored_id)
        if env is None:
            raise NotReplayable(
                f"episode {episode.index} has no images, and {stored_id!r} is not in Gymnasium's "
                f"own registry, so it is not built unasked. {_NAME_THE_ENV}"
            )
        if not _is_plain(episode.task):
            raise NotReplayable(
                f"a replay takes only numbers and single words from a store, but the task is "
                f"{episode.task!r:.80}. If you trust the store, add --env {env}."
            )
    if kwargs is None:
        same_id = stored_id is not None and env.rpartition(":")[2] == stored_id.rpartition(":")[2]
        kwargs = stored_kwargs if same_id else {}
        if doubtful := [name for name, value in kwargs.items() if not _is_plain(value)]:
            raise NotReplayable(
                f"a replay takes only numbers and single words from a store, but its kwarg "
                f"{doubtful[0]!r} is {kwargs[doubtful[0]]!r:.80}. If you trust the store, pass all "
                "the env's kwargs with --kwargs."
            )
    return Choice(env, kwargs)


def _known_id(stored_id: str) -> str | None:
    """The id to build, which imports no module but one that is named in this file."""
    if stored_id in gymnasium.registry or _ATARI_ID.fullmatch(stored_id):
        return stored_id
    name = stored_id.rpartition(":")[2]
    module = _MODULES.get(name.partition("-")[0])
    is_known = module and stored_id in (name, f"{module}:{name}") and "-v" in name
    return f"{module}:{name}" if is_known else None


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return _is_plain(value.tolist())
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value))
    return value is None or isinstance(value, int | float)


@contextlib.contextmanager
def replaying(
    episode: Episode, choice: Choice, steps: Container[int]
) -> Iterator[tuple[Iterator[Array], float | None]]:
    """The frames after these numbers of steps, and the env's frames per second."""
    source, kwargs = load_env(choice.name), dict(choice.kwargs)
    if not callable(source) or takes_keyword(source, "render_mode"):
        kwargs["render_mode"] = "rgb_array"
    with building(choice.name):
        pool = Pool(
            source,
            1,
            env_kwargs=kwargs,
            reward_shape=episode.rewards.shape[1:],
            backend="process",
            worker_env=_headless(),
        )
    with pool:
        if pool.render_mode != "rgb_array":
            raise UsageError(f"{choice.name} cannot be filmed: it does not render 'rgb_array'.")
        frames = _frames(pool.view(autoreset=False), episode, choice.name, steps)
        yield frames, pool.metadata.get("render_fps")


def _headless() -> dict[str, str]:
    """Environment variables with which pygame and MuJoCo render where there is no display."""
    variables = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    if not os.environ.keys() & {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"} and find_library("EGL"):
        variables["MUJOCO_GL"] = "egl"
    return variables


def _frames(pool: Envs, episode: Episode, name: str, steps: Container[int]) -> Iterator[Array]:
    """A video of something else would be worse than none, so each step is compared."""

    def diverged(t: int, what: str) -> UsageError:
        return UsageError(
            f"the replay of episode {episode.index} on {name} differs at step {t}, in its {what}. "
            f"The env may have had wrappers, or its seed may not determine it. {_NAME_THE_ENV}"
        )

    layout = Layout(pool.action_space)
    options = None if episode.task is None else dict(episode.task)
    batch = pool.reset(seed=[episode.seed], options=options)
    for t in range(len(episode) + 1):
        if t:
            if batch.done[0]:
                raise diverged(t - 1, "ending")
            try:
                columns = layout.split(episode.actions, "actions")
                batch = pool.step(layout.join([column[t - 1 : t] for column in columns]))
            except (UsageError, ValueError) as error:
                raise diverged(t, "action space") from error
            if not _close(batch.rewards[0], episode.rewards[t - 1]):
                raise diverged(t, "reward")
        if not _same_obs(batch.obs, episode.obs, t):
            raise diverged(t, "observation")
        if t in steps:
            yield _render(pool, name)
    if episode.terminated != batch.terminated[0]:
        raise diverged(len(episode), "ending")


def _same_obs(replayed: Any, stored: Any, t: int) -> bool:
    """Parts whose form differs, as a wrapper may make it, cannot be compared and are passed."""
    if isinstance(replayed, dict) and isinstance(stored, dict):
        return all(_same_obs(part, stored.get(key), t) for key, part in replayed.items())
    if isinstance(replayed, tuple) and isinstance(stored, tuple) and len(replayed) == len(stored):
        return all(_same_obs(*pair, t) for pair in zip(replayed, stored, strict=True))
    if isinstance(replayed, np.ndarray) and isinstance(stored, np.ndarray):
        return replayed.shape[1:] != stored.shape[1:] or _close(replayed[0], stored[t])
    return True


def _close(replayed: Any, stored: Any) -> bool:
    return bool(np.allclose(replayed, stored, rtol=1e-4, atol=1e-4, equal_nan=True))


def _render(pool: Envs, name: str) -> Array:
    try:
        [frame] = pool.render()
    except Exception as error:  # Most often a missing library or graphics driver.
        reason = f"{type(error).__name__}: {error}".rstrip(".")
        advice = " With no display, MuJoCo needs EGL: install libegl1." * ("OpenGL" in reason)
        raise UsageError(f"{name} failed to render: {reason}.{advice}") from None
    if not isinstance(frame, np.ndarray) or frame.ndim not in (2, 3):
        raise UsageError(f"{name} rendered {frame!r:.60}, which is not an image.")
    return frame
