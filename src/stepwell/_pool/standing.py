"""Finds where envs stand between calls, for a collector that takes them over."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from stepwell._batch import Batch
from stepwell._pool.driver import Driver
from stepwell._pool.pickled_leaves import read_columns
from stepwell._pool.rows import Scope


@contextmanager
def after_replays(driver: Driver, scope: Scope) -> Iterator[None]:
    """Enter the critical section, at a time when none of the scope's envs is being replayed."""
    recovery, rows = driver.dispatch.recovery, scope.all.numbers

    def are_back() -> bool:
        return not (recovery and recovery.aside and np.isin(rows, list(recovery.aside)).any())

    while True:
        with driver.supervisor.critical:
            driver.supervisor.check_open()
            if are_back():
                yield
                return
        driver.wait_loop.until(scope, are_back)


def standing_rows(driver: Driver, scope: Scope) -> Batch:
    """Return the last rows of the scope's envs that await an action."""
    with after_replays(driver, scope):
        rows, results = driver.ledger.standing(scope.all)
        now = driver.board.now.read(rows.index, rows.ids)
    layout = driver.board.observation_layout
    columns = read_columns(layout, now, rows.numbers)
    return Batch(rows.ids.copy(), layout, columns, now.infos, None, *results)
