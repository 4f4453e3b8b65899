"""The only reasons for which a test is left out: on some system, or of a plain `pytest`."""

import sys

import pytest

from tests.support.system import LINUX, WINDOWS, WINE


def slow_if(condition):
    """Mark as `slow` the repeats of a check for which `condition(parameters)` holds."""
    return pytest.mark.slow_if.with_args(condition)


def windows_lacks(what):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows lacks {what}")


def wine_cannot_show(what):
    return pytest.mark.skipif(WINE, reason=f"Wine cannot show {what}")


def only_linux_path(does):
    return pytest.mark.skipif(not LINUX, reason=f"only the Linux path {does}")


def only_windows(has):
    return pytest.mark.skipif(not WINDOWS, reason=f"only Windows {has}")


needs_memory_limit = pytest.mark.skipif(
    not (LINUX or WINDOWS), reason="the portable path refuses memory_limit"
)
needs_fork = windows_lacks("fork")
needs_signals = windows_lacks("signals between processes")
needs_rlimit = windows_lacks("resource limits")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")
needs_symlinks = wine_cannot_show("symbolic links: it makes none")
