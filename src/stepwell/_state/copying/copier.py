"""Saves the state of an env, and loads it into an env that was built in the same way.

The env and its wrappers, its "layers", stay the objects that they are: only their attributes are
pickled and replaced. So they keep their windows, and their code is that of the running program.
"""

import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import gymnasium
from gymnasium.utils import EzPickle

from stepwell._state.attributes import own_attribute, restore_speed
from stepwell._state.copying import (
    caches,
    emulators,
    own_pickles,
    physics,
    pickles,
    renderers,
    screens,
)
from stepwell._state.copying.fidelity import Unfaithful, is_stateless
from stepwell._state.copying.own_code import SCALARS, code_behind, is_ours
from stepwell._state.copying.paths import UNNAMED, Named, fields_of, reachable, walk
from stepwell._state.copying.surroundings import Surroundings
from stepwell._state.copying.unpickling import StateUnpickler, set_state
from stepwell._state.copying.variables import Variables
from stepwell._state.snapshot import PYTHON, Uncopyable, check_python
from stepwell._system.signals import pass_on_if_from_handler

# How the env was made and how it is shown are up to the pool that it is in.
_NOT_STATE = frozenset(
    {"render_mode", "spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
)
_WRAPPED = ("env", "aec_env", "_env", "_environment", "_real")
# Fills a gap for which a new env has nothing, until it is removed. It is an iterator, so that a
# `zip` or an `enumerate` around a generator can be loaded.
_ABSENT: Iterator[Any] = iter([])


def layers(env: Any) -> Iterator[Any]:
    """Yield an env and the envs that it wraps, from the outside in."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        inner = (own_attribute(env, name) for name in _WRAPPED)
        env = next((each for each in inner if hasattr(each, "step")), None)


class Copier:
    """Saves and loads one env. Make it when the env is built: a wrapper may replace what it wraps.

    A layer of stepwell's own lists what is to be stored of it in `_stored`. Those names are part
    of the format.
    """

    def __init__(self, env: Any) -> None:
        self._layers = list(layers(env))
        self._built_with = {
            place: set(vars(layer))
            for place, layer in enumerate(self._layers)
            if _own_method(layer, "__getstate__") and _can_be_refilled(layer)
        }
        self._assets = physics.assets_of(self._layers)
        self._left_out: list[Any] = []  # Of the latest state, what a new env has no equal of.

    def identity(self) -> str:
        """Say which env this is, without modules' names: a script's change when it is imported."""
        names = [type(layer).__name__ for layer in self._layers if not is_ours(type(layer))]
        marks = dict.fromkeys(filter(None, map(_mark_of, self._layers)))
        text = ", ".join([*marks, *[" around ".join(names)] * bool(names)])
        if self._assets:  # A state lacks them, though one of format 1 does not.
            return f"{text}, with meshes {zlib.crc32(str([*self._assets]).encode()):08x}\n{text}"
        return text

    @cached_property
    def _around(self) -> Surroundings:
        every = self._layers
        return Surroundings(
            dict(enumerate(every)), code_behind(every), Variables(every), self._assets
        )

    def _kept(self, env: Any) -> dict[int, Any]:
        """Return the layers whose attributes a load replaces, by their places."""
        in_use = set(map(id, layers(env)))
        return {
            place: layer
            for place, layer in enumerate(self._layers)
            if id(layer) in in_use and _can_be_refilled(layer)
        }

    def _walk(self, env: Any) -> Iterator[Named]:
        """Yield all of the env's state. Each path starts with its layer's place and a colon."""
        kept = self._kept(env)
        roots = [
            (f"{place}:{_name_of(layer)}.{name}", value)
            for place, layer in reversed(kept.items())
            for name, value in attributes_of(layer).items()
        ]
        return walk([*roots, (f":{_name_of(env)}", env)], map(id, kept.values()))

    def save(self, env: Any, *, partly: bool) -> dict[str, Any]:
        """Return the parts of a state, or raise `Uncopyable`.

        `partly` leaves a gap for each thing that cannot be copied, which a load fills from a new
        env. Such a state serves only if `has_outlived_its_gaps` after the reset that comes next.
        """
        if isinstance(env, gymnasium.Env):
            env.unwrapped.np_random  # noqa: B018  Or each copy would draw a seed of its own.
        kept = self._kept(env)
        with screens.kept(kept) as shown:
            return self._save(env, kept, partly=partly) | shown

    def _save(self, env: Any, kept: dict[int, Any], *, partly: bool) -> dict[str, Any]:
        states = {place: _state_of(layer) for place, layer in kept.items()}
        names = {place: list(vars(layer)) for place, layer in kept.items()}
        cached = {place: _cached_by(layer) for place, layer in kept.items()}
        around = self._around._replace(layers=kept)
        lacking = {p: _left_out(kept[p], states[p], around) for p in kept if p in self._built_with}
        shown = {
            place: reachable([states[place], lacking.get(place)], map(id, kept.values()))
            for place, layer in kept.items()
            if place in self._built_with or _own_method(layer, "__setstate__")
        }
        handed = {p: own_pickles.handed_on(kept[p], shown[p]) | lacking.get(p, {}) for p in shown}
        hiding = [(kept[p], attributes_of(kept[p]).values(), shown[p]) for p in shown]
        try:
            pickled = pickles.dump((env, states, names, cached, handed), around, hiding, partly)
        except Unfaithful as error:
            found = (path for path, value in self._walk(env) if value is error.value)
            path = next(found, ":the env").partition(":")[2].partition(UNNAMED)[0]
            raise Uncopyable(f"{path} cannot be copied ({error})") from None
        parts = {"pickle": pickled.blob, "python": PYTHON if pickled.has_code else None}
        if pickled.variables:
            parts["variables"] = pickled.variables
        self._left_out = [value for value in pickled.gaps if not is_stateless(value)]
        if pickled.gaps:
            parts["gaps"] = self._paths_to(pickled.gaps, env)
        return parts | ({"jax": True} if pickled.has_jax_key else {})

    def _paths_to(self, values: list[Any], env: Any) -> Any:
        paths = {id(value): path for path, value in reversed([*self._walk(env)])}
        if not all(id(value) in paths for value in values):
            raise Uncopyable("a part of the env makes something for its pickle that has no copy")
        return [paths[id(value)] for value in values]

    def has_outlived_its_gaps(self, env: Any) -> bool:
        """Whether the env has let go of all that the latest state lacks and that may matter."""
        left_out, self._left_out = {id(value): value for value in self._left_out}, []
        return not left_out or not any(id(value) in left_out for _, value in self._walk(env))

    def can_load(self) -> bool:
        """Whether all that the env remembers can be replaced. If not, it takes a new env."""
        return all(map(caches.can_load, self._layers))

    def load(self, saved: Mapping[str, Any]) -> Any:
        """Return the env, which is a new object only if its class pickles itself."""
        check_python(saved["python"])
        gaps = saved.get("gaps", ())
        own = dict(self._walk(self._layers[0])) if gaps else {}
        fillings = [own.get(path, _ABSENT) for path in gaps]
        variables = saved.get("variables")
        reader = StateUnpickler(saved["pickle"], self._around, fillings, variables)
        loaded: Any = (*reader.load(), {}, {})  # Format 1 has only the first three.
        env, states, names, cached, handed = loaded[:5]
        if any(filling is _ABSENT for filling in fillings):
            _remove_absent([env, states], self._layers)
        for place, state in states.items():
            layer = self._layers[place]
            _clear(layer, names[place], self._built_with.get(place), partly=saved["partly"])
            _refill(layer, state, names[place], handed.get(place, {}))
            caches.load(layer, cached.get(place, {}))
        for emulator in reader.emulators:
            emulators.load(*emulator)
        screens.load(self._around.layers, saved)
        return self._layers[0] if env is None else env

    def tidy(self) -> None:
        """Make the layers fast again, after `save` or `load` has read their `__dict__`."""
        for layer in filter(_can_be_refilled, self._layers):
            restore_speed(layer)


def _mark_of(layer: Any) -> str | None:
    """Return what tells envs of one class apart, such as an id or a game."""
    if is_ours(type(layer)):
        return own_attribute(layer, "_identity")  # type: ignore[no-any-return]
    spec, ale = own_attribute(layer, "spec"), own_attribute(layer, "ale")
    return getattr(spec, "id", None) or emulators.game_of(ale)


def _name_of(layer: Any) -> str:
    return "env" if is_ours(type(layer)) else type(layer).__name__


def _can_be_refilled(layer: Any) -> bool:
    """Whether new attributes restore it. They do not if its class is compiled or pickles itself."""
    methods = ("__new__", "__reduce__", "__reduce_ex__")
    is_plain = all(getattr(type(layer), name) is getattr(object, name) for name in methods)
    return is_plain and hasattr(layer, "__dict__")


def _own_method(layer: Any, name: str) -> Any:
    """Return a pickling method of the layer's class, but not `EzPickle`'s, which save no state."""
    method = getattr(type(layer), name, None)
    return None if method in (getattr(object, name, None), getattr(EzPickle, name)) else method


def _state_of(layer: Any) -> Any:
    getstate = _own_method(layer, "__getstate__")
    try:
        state = getstate(layer) if getstate else attributes_of(layer)
    except Exception as error:
        pass_on_if_from_handler(error)
        raise Uncopyable(f"{_name_of(layer)} cannot be copied ({error})") from error
    return dict(state) if state is vars(layer) else state


def _left_out(layer: Any, state: Any, around: Surroundings) -> dict[str, Any]:
    is_remade = bool(_own_method(layer, "__setstate__"))
    can_be_copied = partial(pickles.can_be_copied, around)
    try:
        return own_pickles.left_out(
            attributes_of(layer), [state], can_be_copied, is_remade=is_remade
        )
    except TypeError as error:
        raise Uncopyable(f"{_name_of(layer)} cannot be copied ({error})") from None


def _cached_by(layer: Any) -> caches.Entries:
    try:
        return caches.save(layer, can_be_put_back=True)
    except TypeError as error:
        raise Uncopyable(f"{_name_of(layer)} cannot be copied ({error})") from None


def attributes_of(layer: Any) -> dict[str, Any]:
    """Return those of a layer's attributes that are state."""
    if is_ours(type(layer)):
        return {name: getattr(layer, name) for name in layer._stored}
    return {name: value for name, value in fields_of(layer).items() if not _stays(name, value)}


def _stays(name: str, value: Any) -> bool:
    """Whether this attribute of a layer is no part of its state."""
    if type(value) in SCALARS:  # Most are, and this is quicker.
        return name in _NOT_STATE
    is_awaited = is_ours(type(value)) and hasattr(value, "__wrapped__")  # An `async def` method.
    return name in _NOT_STATE or is_awaited or renderers.is_renderer(value)


def _clear(layer: Any, names: list[str], built_with: set[str] | None, *, partly: bool) -> None:
    """Drop the attributes that a state does not replace, and that are of this env's own past.

    `built_with` are those that the layer had at first, if it has its own `__getstate__`.
    """
    if is_ours(type(layer)):
        return
    fields, lasting = vars(layer), set(names)
    if built_with is not None:  # What that leaves out may be a cache.
        lasting = {
            name
            for name in lasting & built_with
            if not isinstance(getattr(type(layer), name, None), cached_property)
        }
    elif not partly:
        for name in lasting - fields.keys():  # A window, say, that this env has yet to open.
            if not hasattr(type(layer), name):
                fields[name] = None
    for name in fields.keys() - lasting:
        if not _stays(name, fields[name]):
            del fields[name]
    if built_with is None and not partly:
        for name in fields_of(layer).keys() - fields.keys():  # Slots.
            object.__delattr__(layer, name)


def _refill(layer: Any, state: Any, names: list[str], handed: dict[str, Any]) -> None:
    """Give a layer its state, and then the attributes of `handed`, as the very objects."""
    if is_ours(type(layer)):
        for name, value in state.items():
            object.__setattr__(layer, name, value)
        return
    fields = vars(layer)
    before = dict(fields)
    staying = {name: value for name, value in fields.items() if _stays(name, value)}
    if setstate := _own_method(layer, "__setstate__"):
        setstate(layer, state)
    else:
        for name, value in (state or {}).items():
            if name in fields or name in names:
                fields[name] = value
            else:
                object.__setattr__(layer, name, value)
    set_state(layer, (None, handed | staying))
    renderers.follow(fields, before)


def _remove_absent(values: list[Any], layers: list[Any]) -> None:
    """Take the gaps that stay empty out of their lists, dicts and objects, as in a new env."""
    for holder in reachable(values, map(id, layers)).values():
        fields = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        for key in [key for key, value in fields.items() if value is _ABSENT]:
            del fields[key]
        if isinstance(holder, list):
            holder[:] = [value for value in holder if value is not _ABSENT]
