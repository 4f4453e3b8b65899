"""Refuses and logs every attempt to reach a host. Python runs this file in each child process."""

import os
import socket


def _refuse(target):
    with open(os.environ["REFUSED_CALLS_LOG"], "a") as log:
        print(target, file=log)
    raise OSError(f"these tests use no network, and refused {target}")


def _is_stand_in(address):
    """A test may name one server on loopback, which it has started itself."""
    return "{}:{}".format(*address) == os.environ.get("STAND_IN_ADDRESS")


def _guarded(method):
    def guarded(self, *args):
        if self.family in (socket.AF_INET, socket.AF_INET6) and not _is_stand_in(args[-1]):
            _refuse(args[-1])
        return method(self, *args)

    return guarded


def install(assign=setattr):
    for name in ("connect", "connect_ex", "sendto"):
        assign(socket.socket, name, _guarded(getattr(socket.socket, name)))
    for name in ("getaddrinfo", "gethostbyname"):
        assign(socket, name, lambda host, *args, **kwargs: _refuse(host))


if __name__ == "sitecustomize":
    install()
