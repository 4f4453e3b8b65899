"""What the envs for language models have in common. They declare no spaces, and take any text."""

import random
from typing import Any

from stepwell._sources.proxy import Proxy

# In the metadata of an env that has `random_action(seed, position)`: the library's name.
TEXT_KEY = "text_env"


class TextEnv(Proxy):
    def random_action(self, seed: int, position: int) -> str:
        return random_text(seed)


def random_text(seed: int) -> str:
    """A small number, which is at least a legal move in many games."""
    return str(random.Random(seed).randrange(10))


def reset_arguments(seed: int | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Return the options as keywords, with a seed that `np.random.seed` accepts."""
    return ({} if seed is None else {"seed": seed % 2**32}) | (options or {})
