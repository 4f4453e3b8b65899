"""What tests need from the inside of a pool. No other test module names `_driver` or `_hub`."""

import time

from stepwell._values.pickling import Sealed


def driver(pool):
    return pool._driver


def ledger(pool):
    return driver(pool).ledger


def dispatch(pool):
    return driver(pool).dispatch


def journal(pool):
    return dispatch(pool).recovery.journal


def alarm(pool):
    return driver(pool)._general_path.alarm


def links(pool):
    """The list itself, in which a successor takes the place of a dead worker."""
    return driver(pool).supervisor.links


def lock(pool):
    return driver(pool).supervisor.critical


def attend(pool):
    """Read the workers' messages, but take no reply."""
    driver(pool).supervisor.attend(dispatch(pool), driver(pool).wait_loop.seconds_waited[0])
    time.sleep(0.0005)


def has_listener(pool):
    """Whether a thread sleeps in a wait on this pool."""
    return driver(pool).supervisor.waiters.listener is not None


def has_pending_call(pool):
    return bool(dispatch(pool).calls.by_ticket)


def post_call(pool, function):
    """Have every env run `function`. The reply is read only when the result is called."""
    scope = pool._scope
    call = driver(pool).queries.call(scope.all, [Sealed(function, remote=True)] * pool.num_envs)
    return lambda: driver(pool).queries.wait(scope, call)


def set_stall_after(pool, seconds):
    """For a limit so short that it would fire while the pool starts."""
    driver(pool).wait_loop.stall_after = seconds


def has_waiting_seat(multi_agent_pool):
    return bool(multi_agent_pool._hub.waits)


def worlds(multi_agent_pool):
    """The ordinary pool that has a row for each world."""
    return multi_agent_pool._core


def shorten_limit(pool, doing, seconds):
    """For a limit so short that it would fire while the pool starts."""
    limits = driver(pool).supervisor._deadlines.by_doing
    limits[doing] = limits[doing]._replace(seconds=seconds)
