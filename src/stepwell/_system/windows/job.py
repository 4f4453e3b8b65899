"""A job object: a set of processes that none can leave, and that ends with the one that made it."""

import contextlib
import sys
import time

import psutil
import win32api
import win32con
import win32job

assert sys.platform == "win32"

KILLED = 0xE057E9  # The exit code of a process that `Job.kill` has ended.
_EXIT_WAIT = 4.0  # A killed process can linger in the kernel, on a dead disk or a wedged GPU.


class Job:
    def __init__(self) -> None:
        self._handle = win32job.CreateJobObject(None, "")
        kind = win32job.JobObjectExtendedLimitInformation
        limits = win32job.QueryInformationJobObject(self._handle, kind)
        limits["BasicLimitInformation"]["LimitFlags"] = (
            win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            | win32job.JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION  # No dialog holds a crash up.
        )
        win32job.SetInformationJobObject(self._handle, kind, limits)

    def add(self, pid: int) -> None:
        """Take in a process, and all that it starts from now on."""
        rights = win32con.PROCESS_SET_QUOTA | win32con.PROCESS_TERMINATE
        win32job.AssignProcessToJobObject(self._handle, win32api.OpenProcess(rights, False, pid))

    def resident_memory(self) -> int:
        total = 0
        for pid in self._pids():
            with contextlib.suppress(psutil.Error):  # It has just ended.
                total += psutil.Process(pid).memory_info().rss
        return total

    def kill(self) -> None:
        """End all the processes, and wait until they are gone."""
        win32job.TerminateJobObject(self._handle, KILLED)
        deadline = time.monotonic() + _EXIT_WAIT
        while self._pids() and time.monotonic() < deadline:
            time.sleep(0.002)

    def _pids(self) -> list[int]:
        kind = win32job.JobObjectBasicProcessIdList
        return list(win32job.QueryInformationJobObject(self._handle, kind))
