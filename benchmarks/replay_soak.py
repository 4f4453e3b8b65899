"""The tests' soak of `on_error="replay"`, for a minute or two of one core.

`python -m benchmarks.replay_soak KILLS STEPS` is a run of another length.
"""

import sys

from benchmarks.tables import table
from tests.journal.soak import long_episode, many_kills


def report(kills: int = 300, steps: int = 1_000_000) -> str:
    return table(['`on_error="replay"`', "Measured"], [*many_kills(kills), *long_episode(steps)])


if __name__ == "__main__":
    print(report(*map(int, sys.argv[1:])))
