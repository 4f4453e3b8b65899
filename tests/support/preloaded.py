"""Starts workers as forks of a process that has done their imports, for a tenth of the CPU time."""

import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock


@contextmanager
def preloaded_workers() -> Iterator[None]:
    """Each still runs the program of a warden and its worker, but in our own environment."""
    if sys.platform != "linux":  # Windows lacks fork, and macOS this kind of socket.
        yield
        return
    line, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def start(command, *, pass_fds, **_):
        socket.send_fds(line, [pickle.dumps((command[command.index("-c") :], pass_fds))], pass_fds)
        return SimpleNamespace(pid=int(line.recv(32)), wait=lambda seconds: None, returncode=None)

    with far_end:
        server = subprocess.Popen([sys.executable, "-P", __file__], stdin=far_end)
    with server, line, mock.patch("subprocess.Popen", start):
        yield


def serve() -> None:
    import stepwell._worker.process_main  # noqa: F401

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


def become_warden(command: list[str], numbers: list[int], descriptors: list[int]) -> None:
    import fcntl

    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.argv = ["-c", *command[2:]]
    exec(command[1], {})


if __name__ == "__main__":
    serve()
