"""Seeding an emulator. ALE takes a seed only when it loads a game, which costs 1,500 frames."""

import numpy as np
from ale_py import ALEInterface, ALEState, roms

_HEAD, _LENGTH, _TAIL = 24, 4, 8  # The bytes around the machine's part of a serialised state.
_WORDS_PRINTED = 625, 624  # Only GCC's C++ library prints a generator's position after its words.


class LoadedGame:
    """Loads a game once, and brings back the state that a load with any seed would give.

    Those states differ only in their last part: the generator for sticky actions, as text. A game
    is loaded again each time if its load draws from that generator, as Berzerk's does, or if this
    build of ALE writes its states in another way.
    """

    def __init__(self, ale: ALEInterface, rom: str) -> None:
        self._rom = rom
        ale.setInt("random_seed", 0)
        ale.loadROM(roms.get_rom_path(rom))
        saved: bytes = ale.cloneState(include_rng=True).serialize()
        self._head, self._tail = saved[:_HEAD], saved[-_TAIL:]
        for self._words in _WORDS_PRINTED:
            self._machine = saved[_HEAD + _LENGTH : -_TAIL - len(self._generator(0))]
            self._is_layout_known = self._state(0) == saved
            if self._is_layout_known:
                break

    def load(self, ale: ALEInterface, seed: np.uint32) -> None:
        ale.setInt("random_seed", int(seed.astype(np.int32)))
        if self._is_layout_known:
            ale.restoreState(ALEState(self._state(int(seed))))
        else:
            ale.loadROM(roms.get_rom_path(self._rom))

    def _state(self, seed: int) -> bytes:
        machine = _with_length(self._machine + self._generator(seed))
        state: bytes = self._head + machine + self._tail
        return state

    def _generator(self, seed: int) -> bytes:
        """A new `std::mt19937` as C++ prints it. NumPy's legacy generator is seeded alike."""
        state = np.random.RandomState(seed).get_state(legacy=False)["state"]
        words = [*state["key"].tolist(), state["pos"]][: self._words]
        return _with_length(" ".join(map(str, words)).encode())


def _with_length(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH, "little") + data
