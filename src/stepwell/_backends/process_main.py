"""The program that a worker process runs."""

import faulthandler
import os
import signal
from functools import partial

from stepwell._backends.inheritance import Inheritance
from stepwell._backends.process_connection import Connection
from stepwell._engines import settings
from stepwell._engines.base import RowWriter
from stepwell._platform import yield_to_the_caller
from stepwell._sources.registry import import_registrations

# Ignored by default, so asking for the stack is harmless if an env has put the default back.
STACK_SIGNAL = signal.SIGURG
WAITS_HEADING = "The env is awaiting (most recent call last):"


def main() -> None:
    inheritance, (stack_file, *of_connection) = Inheritance.receive()
    # faulthandler writes from the signal handler itself, so it needs no help from a held GIL.
    faulthandler.enable(stack_file)
    yield_to_the_caller()
    import_registrations(inheritance.registrations)

    connection = Connection(of_connection)
    _answer_stack_requests(stack_file, connection.writer)
    inheritance.output.apply_in_worker(connection.forward)
    tell = partial(settings.tell, inheritance.token, inheritance.module_files)
    settings.expect(inheritance.settings, lambda found: connection.forward(partial(tell, found)))
    connection.serve()


def _answer_stack_requests(stack_file: int, writer: RowWriter) -> None:
    def add_waits(number: int, frame: object) -> None:
        if waits := writer.waits():
            os.write(stack_file, f"{WAITS_HEADING}\n{waits}".encode(errors="replace"))

    signal.signal(STACK_SIGNAL, add_waits)
    faulthandler.register(STACK_SIGNAL, stack_file, chain=True)
