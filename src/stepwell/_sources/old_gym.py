"""Envs written for the `gym` package, before 0.26 or from it on, or only in its manner."""

import inspect
from collections.abc import Mapping
from typing import Any

from gymnasium import Space, spaces

from stepwell._errors import UsageError
from stepwell._sources.proxy import Proxy, class_names
from stepwell._state.copying.copier import layers
from stepwell._values.spaces import ObjectSpace, conform_flag

_ANY = "**"  # Among the keywords of a `reset`, if the innermost one takes any.


class OldGymEnv(Proxy):
    _began_with_pair = False  # The reset's `(value, dict)` was taken for the observation.

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.observation_space = _own_space(real, "observation_space")
        self.action_space = _own_space(real, "action_space")
        self.metadata = dict(getattr(real, "metadata", None) or {})
        modes = self.metadata.get("render_modes") or self.metadata.get("render.modes") or []
        self.metadata["render_modes"] = list(modes)
        self._fixed_mode = getattr(real, "render_mode", None)
        returning = (mode for mode in ("rgb_array", "ansi") if mode in modes)
        self.render_mode = self._fixed_mode or next(returning, None)
        self._reset_takes = reset_keywords(real)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        keywords: dict[str, Any] = {}
        if options:
            if "options" in self._reset_takes:
                keywords["options"] = options
            elif _ANY in self._reset_takes or self._reset_takes.issuperset(options):
                keywords |= options
            else:
                raise UsageError(
                    f"the reset of {self} takes no options, nor the keywords {list(options)}. "
                    "Use set_attr instead."
                )
        if seed is not None:
            if "seed" in self._reset_takes:
                keywords["seed"] = seed
            elif callable(getattr(self._real, "seed", None)):
                self._real.seed(seed)
        result = self._reset_real(keywords)
        has_info = self._has_info(result)
        self._began_with_pair = not has_info and _is_pair(result)
        return result if has_info else (result, {})

    def _reset_real(self, keywords: dict[str, Any]) -> Any:
        return self._real.reset(**keywords)

    def _has_info(self, result: Any) -> bool:
        """Whether a reset returned `(obs, info)`, and not an observation that looks like it."""
        if not _is_pair(result):
            return False
        space = self.observation_space
        if isinstance(space, ObjectSpace) or (isinstance(space, spaces.Tuple) and len(space) == 2):
            return "seed" in self._reset_takes and "return_info" not in self._reset_takes
        return True

    def step(self, action: Any) -> Any:
        result = self._real.step(action)
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise TypeError(
                "step() must return (obs, reward, done, info) or "
                f"(obs, reward, terminated, truncated, info), not {result!r:.80}"
            )
        if self._began_with_pair:
            self._began_with_pair = False
            if not _is_pair(result[0]):
                raise UsageError(
                    f"the reset of {self} seems to return (obs, info), which was taken for the "
                    "observation. Give reset() a parameter `seed`, or return the observation alone."
                )
        if len(result) == 5:
            return result
        obs, reward, done, info = result
        if isinstance(done, Mapping):
            raise TypeError("step() returned a `done` for each agent. Use a MultiAgentPool.")
        info = {} if info is None else info
        done = conform_flag(done, "done")
        truncated = bool(done and isinstance(info, Mapping) and info.get("TimeLimit.truncated"))
        return obs, reward, done and not truncated, truncated, info

    def render(self, *args: Any, **kwargs: Any) -> Any:
        # Before 0.26 the mode is an argument, and its default opens a window.
        if not args and self.render_mode != self._fixed_mode:
            kwargs.setdefault("mode", self.render_mode)
        return super().render(*args, **kwargs)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)


def reset_keywords(env: Any) -> set[str]:
    """Return the keywords that the env's `reset` takes, through wrappers that pass `**kwargs`."""
    named: set[str] = set()
    for layer in layers(env):
        try:
            parameters = inspect.signature(layer.reset).parameters
        except (AttributeError, TypeError, ValueError):  # A compiled method has no signature.
            break
        kinds = {name: each.kind for name, each in parameters.items()}
        named.update(name for name in kinds if kinds[name] is not inspect.Parameter.VAR_KEYWORD)
        if inspect.Parameter.VAR_KEYWORD not in kinds.values():
            break
    else:
        named.add(_ANY)
    return named


def _own_space(env: Any, name: str) -> Any:
    space = getattr(env, name, None)
    return ObjectSpace() if space is None else from_gym_space(space)


def from_gym_space(space: Any) -> Any:
    """The Gymnasium space for one of `gym.spaces`. Anything else is returned as it is."""
    kinds = class_names(space, "gym")
    if isinstance(space, Space) or not kinds:
        return space
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple([from_gym_space(part) for part in space.spaces])
    if "Dict" in kinds:
        return spaces.Dict([(key, from_gym_space(part)) for key, part in space.spaces.items()])
    if "Text" in kinds:
        characters = getattr(space, "character_set", None) or space.charset
        charset = "".join(sorted(characters))
        return spaces.Text(space.max_length, min_length=space.min_length, charset=charset)
    if "Sequence" in kinds:
        return spaces.Sequence(from_gym_space(space.feature_space))
    return ObjectSpace()
