"""What the start of a worker's interpreter has in common on all systems."""

import os
import subprocess
import tempfile
from collections.abc import Mapping
from typing import NamedTuple, Protocol

# With any of these, an OpenMP runtime pins the thread that loads it, as `import torch` does.
PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")

# `faulthandler` writes up to 100 frames of 100 threads.
MOST_LAST_WORDS = 1 << 22
# The thread that matters comes last, after many small writes, and the machine may be busy.
LONGEST_LAST_WORDS = 2.0


class Bounds(NamedTuple):
    """The pool's options that the warden enforces for a worker and its descendants."""

    scratch: bool = False
    memory_limit: int | None = None

    def describe_excess(self, held: int) -> str:
        limit = f"memory_limit={self.memory_limit:_}"
        return f"was killed for holding {held / 1e6:,.0f} MB, past {limit}"


class Start(Protocol):
    """Says where a new process starts. That process gets a pickled copy."""

    @property
    def path(self) -> list[str]: ...

    @property
    def directory(self) -> str: ...

    @property
    def bounds(self) -> Bounds: ...


def python_arguments(preamble: str, module: str) -> list[str]:
    """Return the arguments for an interpreter like ours to run `preamble` and a module's `main`.

    What the imports make lives to the end, so the collector is spared from going through it:
    meanwhile, during steps, and at the exit.
    """
    program = (
        f"import gc, sys; {preamble}; "
        f"gc.disable(); from {module} import main; gc.freeze(); gc.enable(); main()"
    )
    return [*subprocess._args_from_interpreter_flags(), "-c", program]  # type: ignore[attr-defined]  # noqa: SLF001


def name_scratch_folder(environment: Mapping[str, str]) -> str:
    """Return the path for a new folder. The warden makes it, so that it is always removed."""
    parent = environment.get("TMPDIR", "")
    if parent == os.environ.get("TMPDIR", ""):
        parent = tempfile.gettempdir()
    return os.path.abspath(os.path.join(parent, f"stepwell-{os.urandom(6).hex()}"))


def existing_directory(directory: str) -> str:
    """Return this one or another, since a job's directory may be deleted while the job runs."""
    if os.path.isdir(directory):
        return directory
    try:
        return os.getcwd()
    except FileNotFoundError:
        return tempfile.gettempdir()
