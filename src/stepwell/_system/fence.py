"""Keeps the order of reads and writes in shared memory."""

import threading


def fence() -> None:
    """Keep a processor from moving any read or write of shared memory across this call.

    ARM may otherwise show a row's mark before its data. Python has no fence of its own, but
    nothing passes the release of a lock together with the acquire that follows it.
    """
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
