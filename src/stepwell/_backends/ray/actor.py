"""What an actor runs: an ordinary worker process, and a relay between that and the caller.

Envs do not run in the actor itself, which could then not be asked anything while one is stuck.
"""

import os
import pickle
import sys
import threading
from collections.abc import Mapping
from functools import partial

from stepwell._backends.base import Shared
from stepwell._backends.process import WorkerProcess
from stepwell._backends.process_link import ProcessLink
from stepwell._backends.ray.relay import Relay
from stepwell._backends.ray.wire import Message, News, cut
from stepwell._transport.alarm import Bell
from stepwell._worker.inheritance import Inheritance, worker_environment

THREADS = 4  # One for each call that may wait for news, and one to take in a further call.


class StepwellWorker:
    """The actor. Its name shows in Ray's logs and dashboard."""

    def __init__(self, inheritance: Inheritance, variables: Mapping[str, str]) -> None:
        # The node's own entries come first, since they hold the job's runtime environment.
        sys.path += [entry for entry in inheritance.path if entry not in sys.path]
        environment = worker_environment(variables, inheritance.argv)
        path = [os.path.abspath(entry) for entry in sys.path]
        inheritance = inheritance._replace(path=path, caller=None)
        shared = Shared()
        link = ProcessLink(partial(WorkerProcess, inheritance, environment, detached=True), shared)
        self._another_call = Bell()
        self._relay = Relay(link, shared, self._another_call)
        self._turn = threading.Lock()
        self._calls_inside: set[int] = set()
        self._arrived: dict[int, list[Message]] = {}
        self._next_number = 0

    def exchange(self, *pieces: bytes) -> bytes | list[bytes]:
        """Pass messages on, and return the next `News`, in as many pieces as the caller asks for.

        Calls wait here in turn, so news needs no call of its own. If all threads are taken, one
        returns at once, so the caller can always send. Ray keeps no order among the calls of an
        actor with threads, which is why messages and news are numbered.
        """
        number, count, messages = pickle.loads(b"".join(pieces))
        self._arrived[number] = messages
        self._calls_inside.add(number)
        if len(self._calls_inside) > 1:
            self._another_call.ring()
        with self._turn:
            try:
                news = self._next_news()
            finally:
                self._calls_inside.remove(number)
        pickled = pickle.dumps(tuple(news), pickle.HIGHEST_PROTOCOL)
        return pickled if count == 1 else cut(pickled, count)

    def ping(self) -> None:
        """Do nothing. The caller learns from its failure that the actor is lost."""

    def _next_news(self) -> News:
        while True:
            while self._next_number in self._arrived:
                for message in self._arrived.pop(self._next_number):
                    self._relay.handle(message)
                self._next_number += 1
            if len(self._calls_inside) == THREADS or self._relay.wait_for_news():
                return self._relay.take_news()
            self._another_call.silence()
