"""The program that a worker process runs."""

from stepwell._sources.registry import import_registrations
from stepwell._system import machine, processes
from stepwell._worker import last_words, stacks
from stepwell._worker.process_connection import Connection


def main() -> None:
    inheritance, (stack_line, *of_connection), last_words_file = processes.arrive()
    inheritance.apply()
    machine.yield_to_the_caller()
    connection = Connection(of_connection, lambda: import_registrations(inheritance.registrations))
    processes.after_fork(lambda: connection.writer.is_fork.__setitem__(0, 1))
    processes.leave_last_words(last_words_file)
    stacks.answer_questions(stack_line, lambda: connection.writer.waits())
    inheritance.output.apply_in_worker(connection.forward)
    with last_words.exit_on_error(last_words_file):  # A successor's initializer may raise.
        connection.serve()
