"""The program that a worker process runs."""

import faulthandler
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from stepwell._backends.debugger import refuse_breakpoints
from stepwell._backends.lingering import Lingerer
from stepwell._backends.output import OutputSettings
from stepwell._backends.script_functions import send_by_value
from stepwell._backends.worker import Worker
from stepwell._engines.base import Desk
from stepwell._platform import yield_to_the_caller
from stepwell._sources.registry import export_registrations, import_registrations
from stepwell._transport.channel import Channel
from stepwell._transport.memory import SharedMemory
from stepwell._transport.messages import Farewell, Hire, Notice, Reply, Request
from stepwell._transport.pulse import PULSE_BYTES, Pulse

# Ignored by default, so asking for the stack is harmless if an env has put the default back.
STACK_SIGNAL = signal.SIGURG
WAITS_HEADING = "The env is awaiting (most recent call last):"


class Inheritance(NamedTuple):
    """What a worker takes over from the caller's process."""

    path: list[str]
    directory: str
    argv: list[str]
    registrations: list[bytes]
    output: OutputSettings = OutputSettings([], {}, False)

    @classmethod
    def here(cls) -> "Inheritance":
        path = [os.path.abspath(entry) for entry in sys.path]
        return cls(path, os.getcwd(), sys.argv[:], export_registrations(), OutputSettings.here())

    def write(self, descriptor: int) -> None:
        with open(descriptor, "wb", closefd=False) as file:
            pickle.dump(self, file)

    @staticmethod
    def read(descriptor: int) -> "Inheritance":
        with open(descriptor, "rb") as file:
            file.seek(0)
            inheritance: Inheritance = pickle.load(file)
        return inheritance


def main() -> None:
    descriptors = [int(number) for number in sys.argv[1].split(",")]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    requests, replies, memory, pulse_memory, stack_file, start_file = descriptors

    # faulthandler writes from the signal handler itself, so it needs no help from a held GIL.
    faulthandler.enable(stack_file)
    # Not SIG_IGN, which the env's children would inherit.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    refuse_breakpoints(only_in_worker_threads=False)
    yield_to_the_caller()

    inheritance = Inheritance.read(start_file)
    sys.argv = inheritance.argv
    import_registrations(inheritance.registrations)
    send_by_value()

    channel = _WorkerChannel(requests, replies)
    desk = Desk(Pulse(SharedMemory(pulse_memory).map(PULSE_BYTES)), channel.send, channel.ring)
    _answer_stack_requests(stack_file, desk)
    inheritance.output.apply_in_worker(lambda issue: channel.forward(desk, issue))
    _serve(channel, Worker(desk, SharedMemory(memory).map, remote=True))


class _WorkerChannel(Channel):
    """An env may print from any thread, from a forked child, or from a finalizer during a send."""

    def __init__(self, read_descriptor: int, write_descriptor: int) -> None:
        super().__init__(read_descriptor, write_descriptor)
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._said_farewell = False

    def send(self, message: Request | Reply) -> bool:
        with self._lock:
            self._said_farewell |= type(message) is Farewell
            return super().send(message)

    def ring(self) -> None:
        with self._lock:
            super().ring()

    def forward(self, desk: Desk, issue: Callable[[], None]) -> bool:
        if os.getpid() != self._pid:
            return False
        with self._lock:
            if self.backlog or self._said_farewell:
                return False
            in_the_envs_thread = threading.current_thread() is threading.main_thread()
            (desk.send_aside if in_the_envs_thread else self.send)(Notice(issue))
        return True


def _answer_stack_requests(stack_file: int, desk: Desk) -> None:
    def add_waits(number: int, frame: object) -> None:
        if waits := desk.waits():
            os.write(stack_file, f"{WAITS_HEADING}\n{waits}".encode(errors="replace"))

    signal.signal(STACK_SIGNAL, add_waits)
    faulthandler.register(STACK_SIGNAL, stack_file, chain=True)


def _serve(channel: Channel, worker: Worker) -> None:
    lingerer = Lingerer(channel.read_descriptor)
    try:
        while not worker.closed:
            lingerer.wait()
            for request in channel.receive() or ():
                if type(request) is Hire:
                    lingerer.note_hire(request)
                worker.take_up(request)
                worker.desk.report()
            if worker.desk.unfinished:
                worker.desk.unfinished(channel.read_descriptor)
    except (EOFError, BrokenPipeError):
        pass  # The caller is gone, and the warden is on its way.
