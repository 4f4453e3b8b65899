"""The program that a worker process runs."""

import faulthandler
import os
import pickle
import signal
import sys
from typing import NamedTuple

from stepwell._backends.debugger import refuse_breakpoints
from stepwell._backends.output import OutputSettings
from stepwell._backends.process_connection import Connection
from stepwell._backends.script_functions import send_by_value
from stepwell._engines.base import RowWriter
from stepwell._platform import yield_to_the_caller
from stepwell._sources.registry import export_registrations, import_registrations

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
    stack_file, start_file, *of_connection = descriptors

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

    connection = Connection(of_connection)
    _answer_stack_requests(stack_file, connection.writer)
    inheritance.output.apply_in_worker(connection.forward)
    connection.serve()


def _answer_stack_requests(stack_file: int, writer: RowWriter) -> None:
    def add_waits(number: int, frame: object) -> None:
        if waits := writer.waits():
            os.write(stack_file, f"{WAITS_HEADING}\n{waits}".encode(errors="replace"))

    signal.signal(STACK_SIGNAL, add_waits)
    faulthandler.register(STACK_SIGNAL, stack_file, chain=True)
