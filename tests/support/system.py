"""What tests do to processes, on any system. Workers import this, so it imports little."""

import ctypes
import faulthandler
import os
import signal
import sys
import threading

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
# Whether stepwell takes its Linux path.
LINUX = sys.platform == "linux" and os.environ.get("STEPWELL_PORTABLE") != "1"

LIBC = ctypes.CDLL("ucrtbase" if WINDOWS else None)

# The exit codes of a program after `kill`, and after a KeyboardInterrupt that it did not catch.
KILLED_CODE = 9 if WINDOWS else -signal.SIGKILL
INTERRUPTED_CODE = 0xC000013A if WINDOWS else -signal.SIGINT
# What stepwell's errors say of a worker after `kill`, and after `crash`.
KILLED = "exited with code 9" if WINDOWS else "killed by SIGKILL"
CRASHED = "killed by an access violation (0xC0000005)" if WINDOWS else "killed by SIGSEGV"

# Signals that a program may handle. `signal.raise_signal` sends either, and `set_alarm` the second.
USER_SIGNAL = signal.SIGTERM if WINDOWS else signal.SIGUSR1
ALARM = signal.SIGBREAK if WINDOWS else signal.SIGALRM


def kill(pid):
    os.kill(pid, abs(KILLED_CODE))


def die():
    kill(os.getpid())


def crash():
    """Read address 0. On Windows, ctypes would turn that into an exception."""
    faulthandler._read_null() if WINDOWS else ctypes.string_at(0)


def stop(pid=None):
    """Suspend a process, by default this one. Wait for that, since no system does it at once."""
    import psutil

    process = psutil.Process(pid)
    process.suspend()
    if pid and WINDOWS:
        for thread in process.threads():
            _wait_until_suspended(thread.id)
    while pid and not WINDOWS and process.status() != psutil.STATUS_STOPPED:
        os.sched_yield()


def _wait_until_suspended(thread_id):
    """Windows answers a question about a thread's registers only once that stands still."""
    import win32api
    import win32con

    thread = win32api.OpenThread(win32con.THREAD_GET_CONTEXT, False, thread_id)
    context = (ctypes.c_uint32 * 512)()
    context[12] = 0x100001  # Its flags: CONTEXT_CONTROL.
    assert ctypes.CDLL("kernel32").GetThreadContext(ctypes.c_void_p(int(thread)), context)


def sleep_in_c(milliseconds, library=ctypes.CDLL):
    """Return whether the sleep was cut short: it is not repeated after a signal.

    With `ctypes.PyDLL` it holds the GIL.
    """
    if WINDOWS:
        return library("kernel32").SleepEx(milliseconds, True) != 0
    return library(None).poll(None, 0, milliseconds) != 0


def hold_the_gil():
    while True:
        sleep_in_c(1_000_000, ctypes.PyDLL)


def set_alarm(seconds):
    """Have this process get `ALARM` once."""
    if WINDOWS:
        threading.Timer(seconds, signal.raise_signal, [ALARM]).start()
    else:
        signal.setitimer(signal.ITIMER_REAL, seconds)


def interrupt(pid):
    """Send one process what Ctrl-C sends."""
    if not WINDOWS:
        os.kill(pid, signal.SIGINT)
        return
    # A console starts this routine as a thread of each of its processes. A test has no console of
    # its own, so it does the same. System libraries have one address in all processes.
    import _winapi

    routine = ctypes.CDLL("kernelbase").CtrlRoutine
    start = ctypes.CDLL("kernel32").CreateRemoteThread
    start.argtypes, start.restype = [ctypes.c_void_p] * 7, ctypes.c_void_p
    process = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid)
    try:
        if not (thread := start(process, None, 0, routine, signal.CTRL_C_EVENT, 0, None)):
            raise ProcessLookupError(pid)
        _winapi.CloseHandle(thread)
    finally:
        _winapi.CloseHandle(process)


def descriptors():
    """The numbers of this process's descriptors, or on Windows of its handles."""
    if not WINDOWS:
        return set(map(int, os.listdir("/dev/fd")))
    # Not all kinds: Python has a semaphore for each of its locks.
    kinds = "File", "Section", "Process", "Job", "Event"
    query, answer = ctypes.CDLL("ntdll").NtQueryObject, (ctypes.c_void_p * 128)()
    return {
        handle
        for handle in range(4, 2**13, 4)
        if query(ctypes.c_void_p(handle), 2, answer, ctypes.sizeof(answer), None) == 0
        and ctypes.wstring_at(answer[1]) in kinds
    }
