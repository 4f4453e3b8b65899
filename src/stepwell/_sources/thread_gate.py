"""Keeps Kaggle's games off the thread backend when only a built env can tell what it is."""

import threading
from collections.abc import Callable

from stepwell._engines.python.roster import Env
from stepwell._errors import UsageError
from stepwell._sources.kaggle_env import UNSAFE_IN_THREADS
from stepwell._sources.kaggle_trainer import learner_held_by


class ThreadGate:
    """Builds a pool's first env alone, since two games made at once leave `sys.stdout` closed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._passed = self._refused = False

    def admit(self, build: Callable[[], Env]) -> Env:
        with self._lock:
            if not self._passed:
                env = self._checked(build)
                self._passed = True
                return env
        return self._checked(build)

    def _checked(self, build: Callable[[], Env]) -> Env:
        if not self._refused:
            env = build()
            if learner_held_by(env) is None:
                return env
            self._refused = True
            env.close()
        raise UsageError(
            f"backend='thread' cannot be used: {UNSAFE_IN_THREADS}. Use backend='process'."
        )
