"""What a fresh interpreter takes over from its caller, so that it behaves as a part of it."""

import io
import multiprocessing
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from stepwell._sources.registry import export_registrations
from stepwell._system import interrupts
from stepwell._system.launch import PINNING, Bounds
from stepwell._system.ray_connection import joining_variables
from stepwell._values.settings import Settings, note_worker_env
from stepwell._values.user_modules import find_by_file
from stepwell._worker.debugger import refuse_breakpoints
from stepwell._worker.output import OutputSettings
from stepwell._worker.script_functions import send_by_value

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


class Inheritance(NamedTuple):
    path: list[str]
    directory: str
    argv: list[str]
    settings: Settings
    registrations: list[bytes]
    output: OutputSettings
    authkey: bytes
    handled_signals: set[int]
    caller: int | None  # Its pid, if it is on the same machine.
    bounds: Bounds

    @classmethod
    def here(cls, bounds: Bounds) -> "Inheritance":
        directory = working_directory()
        return cls(
            path=[_absolute(os.fspath(entry), directory) for entry in sys.path],
            directory=directory,
            argv=sys.argv[:],
            settings=Settings.here(),
            registrations=export_registrations(),
            output=OutputSettings.here(),
            authkey=bytes(multiprocessing.current_process().authkey),
            handled_signals=interrupts.handled_here(),
            caller=os.getpid(),
            bounds=bounds,
        )

    def apply(self) -> None:
        """Apply all but `registrations` and `output`. The new process calls this."""
        sys.argv = self.argv
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # A killed worker's prints are not lost.
        interrupts.outlive(self.handled_signals, self.caller)
        find_by_file(self.settings.files, first=self.caller is not None)
        self.settings.apply()
        multiprocessing.current_process().authkey = self.authkey  # As in a child that it spawns.
        refuse_breakpoints(only_in_worker_threads=False)
        send_by_value()


def _absolute(entry: str, directory: str) -> str:
    """Make a path absolute if it exists. Other entries of `sys.path` may be a hook's keywords."""
    path = os.path.normpath(os.path.join(directory, entry))
    return path if os.path.exists(path) else entry


def working_directory() -> str:
    """Return the working directory, or an empty string if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def worker_environment(own: Mapping[str, str], argv: list[str]) -> dict[str, str]:
    # With the variables of `PINNING`, each worker would pin itself to the same first core.
    inherited = {name: value for name, value in os.environ.items() if name not in PINNING}
    variables = {**inherited, **joining_variables(argv), **own, **note_worker_env(own)}
    # Without a fixed seed, the order of a set of strings differs between workers and between runs.
    variables["PYTHONHASHSEED"] = variables.get("PYTHONHASHSEED") or "0"
    # The workers fill the cores already. The BLAS libraries fall back on OpenMP's variable,
    # so where the user has set that one, theirs must not be set over it.
    if "OMP_NUM_THREADS" in variables:
        return variables
    return dict.fromkeys(_THREAD_VARIABLES, "1") | variables
