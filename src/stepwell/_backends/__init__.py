"""Where an engine runs. A backend carries requests to it and replies back."""

from stepwell._backends.base import Backend, BackendOptions
from stepwell._backends.inline import InlineBackend
from stepwell._backends.process import ProcessBackend
from stepwell._backends.thread import ThreadBackend
from stepwell._errors import UsageError, missing_extra
from stepwell._system import machine

_BACKENDS: dict[str, type[Backend]] = {
    "process": ProcessBackend,
    "thread": ThreadBackend,
    "inline": InlineBackend,
}

__all__ = ["Backend", "BackendOptions", "backend_class"]


def backend_class(name: str) -> type[Backend]:
    if name == "ray":
        if not machine.RUNS_RAY:
            raise UsageError(
                "backend='ray' does not work on Windows. Use backend='process', or run the "
                "program on Linux, as in WSL."
            )
        try:
            from stepwell._backends.ray.backend import RayBackend
        except ImportError as error:
            raise missing_extra("backend='ray'", "ray", error) from None
        return RayBackend
    if name not in _BACKENDS:
        raise UsageError(f"there is no backend {name!r}. Choose from {', '.join(_BACKENDS)}, ray.")
    return _BACKENDS[name]
