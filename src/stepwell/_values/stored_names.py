"""The names by which snapshots refer to stepwell's own functions and classes.

Code may move, but a stored name is for good. Whoever moves one of these changes its right side.
"""

import io
import pickletools
from collections.abc import Callable
from functools import lru_cache

from stepwell._errors import UsageError

# From each stored name to today's place. A place is written as the first name that leads to it.
PLACES = {
    "_pool.calls:call_function": "_pool.calls:call_function",
    "_pool.calls:call_method": "_pool.calls:call_method",
    "_pool.calls:set_attribute": "_pool.calls:set_attribute",
    "_pool.envs:_call_by_name": "_envs.single:_call_by_name",
    "_sources.kaggle_agents:SeededRandom": "_sources.kaggle_agents:SeededRandom",
    "_sources.kaggle_agents:_random_football": "_sources.kaggle_agents:_random_football",
    "_sources.kaggle_agents:_random_sign": "_sources.kaggle_agents:_random_sign",
    "_sources.kaggle_env:Record": "_sources.kaggle_env:Record",
    "_sources.kaggle_env:Referee": "_sources.kaggle_env:Referee",
    "_sources.kaggle_env:Referee._overhear": "_sources.kaggle_env:Referee._overhear",
    "_sources.kaggle_env:_random_actions": "_sources.proxy:own_random_actions",
    "_transport.pickling:Sealed": "_values.pickling:Sealed",
    "_transport.pickling:_fill_class": "_values.pickling:_fill_class",
    "_transport.pickling:_fill_function": "_values.pickling:_fill_function",
    "_transport.pickling:_make_code": "_values.pickling:_make_code",
    "_transport.spaces:ObjectSpace": "_values.spaces:ObjectSpace",
    "compat._sb3_calls:run_method": "compat._sb3_calls:run_method",
    "compat._sb3_calls:set_on_outermost": "compat._sb3_calls:set_on_outermost",
    "adopt fields": "_state.copying.unpickling:adopt_fields",
    "fill": "_state.copying.memory:fill",
    "fill objects": "_state.copying.memory:fill_objects",
    "set gradient": "_state.copying.memory:set_gradient",
    "look into": "_state.copying.memory:look_into",
    "set state": "_state.copying.unpickling:set_state",
    # The states of format 1 have these short names.
    "code": "_values.pickling:_make_code",
    "fill class": "_values.pickling:_fill_class",
    "fill function": "_values.pickling:_fill_function",
    "fill object": "_state.copying.unpickling:fill_object",
    "kaggle football agent": "_sources.kaggle_agents:_random_football",
    "kaggle overhear": "_sources.kaggle_env:Referee._overhear",
    "kaggle record": "_sources.kaggle_env:Record",
    "kaggle referee": "_sources.kaggle_env:Referee",
    "kaggle rps agent": "_sources.kaggle_agents:_random_sign",
    "mujoco": "_state.copying.physics:load",
    "object space": "_values.spaces:ObjectSpace",
    "surface": "_state.copying.renderers:load_surface",
    "subsurface": "_state.copying.renderers:load_subsurface",
}
NAMES = {place: name for name, place in reversed(PLACES.items())}

PREFIX = "stepwell."
_MOST_CACHED_BYTES = 4096


def to_stored(pickles: bytes) -> bytes:
    """Put stored names in pickles that were made for a worker, or by one."""
    return _rename(pickles, _stored_name)


def from_stored(pickles: bytes) -> bytes:
    """Put today's places in stored pickles, so that any unpickler can load them."""
    return _rename(pickles, _todays_place)


def _todays_place(name: str) -> str:
    return PLACES.get(name, name)


def _stored_name(place: str) -> str:
    module = place.partition(":")[0]
    if place not in NAMES and any(part.startswith("_") for part in module.split(".")):
        raise UsageError(f"a snapshot cannot hold stepwell's own {place.partition(':')[2]}.")
    return NAMES.get(place, place)


def _rename(pickles: bytes, rename: Callable[[str], str]) -> bytes:
    if PREFIX.encode() not in pickles:
        return pickles
    rewrite = _rewrite if len(pickles) <= _MOST_CACHED_BYTES else _rewrite.__wrapped__
    return rewrite(pickles, rename)


@lru_cache(maxsize=256)
def _rewrite(pickles: bytes, rename: Callable[[str], str]) -> bytes:
    """It does not load the pickles, since that could run the user's code."""
    source, pieces = io.BytesIO(pickles), []
    while source.tell() < len(pickles):
        memo: list[object] = []
        module = name = None  # The two values that were pushed last, if they are text.
        for opcode, argument, start in pickletools.genops(source):
            piece = pickles[start : source.tell()]
            if opcode.name == "FRAME":  # Frames are optional, and their lengths would be wrong.
                continue
            if opcode.name == "STACK_GLOBAL" and str(module).startswith(PREFIX):
                new = rename(f"{str(module).removeprefix(PREFIX)}:{name}")
                piece = f"00c{PREFIX}{new}\n".replace(":", "\n").encode()  # POP, POP, GLOBAL.
            elif opcode.name == "GLOBAL" and str(argument).startswith(PREFIX):
                new = rename(str(argument).removeprefix(PREFIX).replace(" ", ":"))
                piece = f"c{PREFIX}{new}\n".replace(":", "\n").encode()
            pieces.append(piece)
            if opcode.name == "MEMOIZE":
                memo.append(name)
            elif opcode.name.endswith("BINGET"):
                module, name = name, memo[argument]  # type: ignore[index]
            else:
                module, name = name, argument if "UNICODE" in opcode.name else None
    return b"".join(pieces)
