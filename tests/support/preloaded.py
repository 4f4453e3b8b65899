"""Starts workers as forks of a process that has done their imports, for a tenth of the CPU time.

Each still runs the whole program of a warden and its worker. It works on Linux only: Windows lacks
fork, and macOS this kind of socket.
"""

import contextlib
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from types import SimpleNamespace

_MAIN = "stepwell._worker.process_main"
_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Preloader:
    """Serves the workers that have the environment of its first one. Others start afresh."""

    def __init__(self) -> None:
        self._line: socket.socket | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        from stepwell._system import processes

        if sys.platform == "linux":
            processes.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": self._start})
        try:
            yield
        finally:
            processes.subprocess = subprocess

    def close(self) -> None:
        if self._line:
            self._line.close()

    def _start(self, command, **options):
        import psutil

        from tests.support.processes import adopt

        environment, passed = dict(options["env"]), options["pass_fds"]
        environment.pop("PYTEST_CURRENT_TEST", None)
        python, program = command[: command.index("-c")], command[command.index("-c") :]
        with self._lock:
            if self._line is None and _MAIN in program[1]:
                self._line, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
                self._environment = environment
                with far_end:
                    server = [*python, "-c", _SERVE, *sys.path]
                    subprocess.run(server, stdin=far_end, env=environment, check=True)
            if _MAIN not in program[1] or environment != self._environment:
                return subprocess.Popen(command, **options)
            request = pickle.dumps((program, options["cwd"], [1, 2, *passed]))
            socket.send_fds(self._line, [request], [1, 2, *passed])
            warden = adopt(int(self._line.recv(32)))

        def wait(seconds):
            psutil.wait_procs([warden], seconds)

        return SimpleNamespace(pid=warden.pid, wait=wait, returncode=None)


@contextlib.contextmanager
def preloaded_workers() -> Iterator[None]:
    with contextlib.closing(Preloader()) as preloader, preloader.in_use():
        yield


def serve() -> None:
    """Serve until the line closes. As a child of the tests' process it would count as a leak."""
    if os.fork():
        os._exit(0)
    __import__(_MAIN)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    line = socket.socket(fileno=0)
    while True:
        request, descriptors, *_ = socket.recv_fds(line, 2**16, 32)
        if not request:
            return
        if not (pid := os.fork()):
            line.detach()
            become_warden(*pickle.loads(request), descriptors)
            return
        for descriptor in descriptors:
            os.close(descriptor)
        line.send(b"%d" % pid)


def become_warden(program: list[str], folder: str, numbers: list[int], descriptors: list[int]):
    """The server has inherited the signal mask with which a warden starts."""
    import fcntl

    import numpy as np

    os.setpgid(0, 0)
    os.chdir(folder)
    np.random.seed()
    os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in (null, *descriptors):
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.argv = ["-c", *program[2:]]
    exec(program[1], vars(sys.modules["__main__"]))
