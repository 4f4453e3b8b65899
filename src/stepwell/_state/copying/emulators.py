"""ALE's emulator. Its `cloneState` leaves out one thing: the action that is sticking.

That action can be neither read nor set. But it counts only for the frames in which it will go on
sticking, and the generator tells how many those are. So it is found by trying each action on those
frames, and set by playing it until it has taken hold.
"""

import random
import re
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

_ACTIONS = range(18)
_NOOP = 0
_PLAYERS = 2  # Each has a draw in every frame.
# A state ends with the generator for sticky actions, as C++ prints one: 624 words and a position.
_GENERATOR = re.compile(rb"((?:[0-9]++ ){624})(\d+).{8}\Z", re.DOTALL)
_TRUE = b"\xb2\xfa\xb1\xfa"  # It comes after this mark and its length.


def is_emulator(value: Any) -> bool:
    return type(value).__name__ in ("ALEInterface", "EmulatorStandIn")


def bare(ale: Any) -> Any:
    """Return the emulator itself, also for what stands in for it."""
    return getattr(ale, "emulator", ale)


def game_of(value: Any) -> str | None:
    return Path(value.getString("rom_file")).stem if is_emulator(value) else None


def save(ale: Any, env: Any) -> tuple[bytes, int]:
    state = ale.cloneState(include_rng=True)
    if _stickiness(ale) and getattr(env, "continuous", False):
        raise TypeError("ALE does not tell which continuous action is sticking")
    frames = _sticking_frames(ale, saved := state.serialize())
    return saved, _sticking_action(ale, state, frames) if frames else _NOOP


def load(ale: Any, saved: bytes, action: int) -> None:
    from ale_py import ALEState

    state = ALEState(saved)
    _make_stick(ale, state, _sticking_frames(ale, saved), action)


def reseed(ale: Any, seed: int) -> None:
    """Shuffle the generator's words by `seed`. ALE itself takes a seed only in a slow load."""
    if _stickiness(ale):
        state = ale.cloneState(include_rng=True)
        found = _find_generator(saved := state.serialize())
        words = b" ".join(np.random.default_rng(seed).permutation(found[1].split()))
        ale.restoreState(type(state)(saved[: found.start()] + words + saved[found.end(1) - 1 :]))


def _stickiness(ale: Any) -> float:
    probability: float = ale.getFloat("repeat_action_probability")
    return probability % 1  # At 1, no action ever takes hold.


def _find_generator(saved: bytes) -> re.Match[bytes]:
    found = _GENERATOR.match(saved, saved.rfind(_TRUE) + len(_TRUE) + 4)
    if found is None:
        raise TypeError("this release of ale-py saves its generator in an unknown way")
    return found


def _sticking_frames(ale: Any, saved: bytes) -> int:
    if not (probability := _stickiness(ale)):
        return 0
    words, position = _find_generator(saved).groups()
    generator = random.Random(0)  # The same Mersenne Twister.
    numbers = np.fromstring(words, np.uint64, sep=" ").tolist()
    generator.setstate((random.Random.VERSION, (*numbers, int(position)), None))
    draws = (generator.getrandbits(32 * _PLAYERS) % 2**32 / 2**32 for _ in count())
    return next(frames for frames, draw in enumerate(draws) if draw >= probability)


def _sticking_action(ale: Any, state: Any, frames: int) -> int:
    """Return the first action that has the same effect as the one which is sticking."""
    outcome = _play(ale, state, frames, _NOOP)
    for action in _ACTIONS:
        _make_stick(ale, state, frames, action)
        if _play(ale, state, frames, _NOOP) == outcome:
            _make_stick(ale, state, frames, action)
            return action
    ale.restoreState(state)
    raise TypeError("this release of ale-py makes actions stick in an unknown way")


def _make_stick(ale: Any, state: Any, frames: int, action: int) -> None:
    _play(ale, state, frames + 1, action)
    ale.restoreState(state)


def _play(ale: Any, state: Any, frames: int, action: int) -> bytes:
    ale.restoreState(state)
    for _ in range(frames):
        ale.act(action)
    outcome: bytes = ale.cloneState().serialize()
    return outcome
