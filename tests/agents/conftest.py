import threading

import pytest


@pytest.fixture(autouse=True)
def no_older_threads(monkeypatch):
    """A seat asks whether it is on the only thread, and libraries in earlier tests leave some."""
    listing = threading.enumerate
    older = set(listing()) - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda: [t for t in listing() if t not in older])
