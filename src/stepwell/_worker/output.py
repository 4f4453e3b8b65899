"""Carries an env's warnings, log records and prints from its worker to the caller's program.

They are issued there, so the program's own filters, handlers and notebook cells get them.
"""

import logging
import sys
import warnings
from collections.abc import Callable
from functools import partial
from io import TextIOWrapper
from typing import Any, NamedTuple, TextIO

# Takes what the caller is to run, and returns whether that could be sent.
Forward = Callable[[Callable[[], None]], bool]


class OutputSettings(NamedTuple):
    """How the caller's program has set up its output."""

    redirected: list[str]  # The streams that no longer write to the descriptors a worker inherits.
    encodings: dict[str, tuple[str, str | None]]  # Of the others, with their error handlers.
    log_levels: dict[str, int]
    has_log_handlers: bool

    @classmethod
    def here(cls) -> "OutputSettings":
        redirected, encodings = [], {}
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not getattr(sys, f"__{name}__"):
                redirected.append(name)
            elif isinstance(stream, TextIOWrapper):
                encodings[name] = stream.encoding, stream.errors
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        levels = {name: level for name, it in loggers.items() if (level := getattr(it, "level", 0))}
        return cls(redirected, encodings, levels, bool(logging.root.handlers))

    def apply_in_worker(self, forward: Forward) -> None:
        for name, (encoding, errors) in self.encodings.items():
            if isinstance(stream := getattr(sys, name), TextIOWrapper):
                stream.reconfigure(encoding=encoding, errors=errors)
        for name in self.redirected:
            setattr(sys, name, _Stream(name, getattr(sys, name), forward))
        warnings.showwarning = partial(_forward_warning, forward, warnings.showwarning)
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        # Where the program has not set logging up, the env is free to, as it would be in-process.
        if self.has_log_handlers:
            logging.root.addHandler(_LogHandler(forward))
        else:
            logging.lastResort = _LogHandler(forward)


class _Stream:
    def __init__(self, name: str, original: TextIO, forward: Forward) -> None:
        self._name, self._original, self._forward = name, original, forward

    def write(self, text: str) -> int:
        if type(text) is str and self._forward(partial(_print, self._name, text)):
            return len(text)
        return self._original.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _print(stream: str, text: str) -> None:
    if (file := getattr(sys, stream)) is not None:
        file.write(text)
        if text.endswith("\n"):
            file.flush()


def _forward_warning(
    forward: Forward,
    show: Callable[..., None],
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    # By name: to unpickle the class would import the env's library in the caller.
    lineage = [(kind.__module__, kind.__name__) for kind in category.__mro__]
    if not forward(partial(_warn, str(message), lineage, filename, lineno, _module_at(filename))):
        show(message, category, filename, lineno, file, line)


def _module_at(filename: str) -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename != filename:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else filename


_WARNED: dict[Any, Any] = {}  # So that a warning which every worker issues is shown once.


def _warn(text: str, lineage: list[tuple[str, str]], filename: str, line: int, module: str) -> None:
    kinds = (getattr(sys.modules.get(home), name, None) for home, name in lineage)
    category = next(kind for kind in kinds if isinstance(kind, type))
    warning = category.__new__(category)  # type: ignore[call-overload]
    warning.args = (text,)  # Its constructor may want other arguments.
    warnings.warn_explicit(warning, category, filename, line, module, _WARNED)


class _LogHandler(logging.Handler):
    def __init__(self, forward: Forward) -> None:
        super().__init__()
        self._forward = forward

    def handle(self, record: logging.LogRecord) -> bool:
        """Send a record. A lock here could deadlock with a finalizer that logs during a send."""
        if kept := self.filter(record):
            self.emit(kept if isinstance(kept, logging.LogRecord) else record)
        return bool(kept)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)  # With its traceback, which cannot be pickled.
            plain = (str, int, float, bool, type(None))
            fields = {k: v if type(v) in plain else repr(v) for k, v in vars(record).items()}
            fields |= dict.fromkeys(("args", "exc_info", "exc_text", "stack_info")) | {"msg": text}
            if not self._forward(partial(_log, fields, _was_handled(record))):
                print(text, file=sys.stderr)
        except Exception:
            self.handleError(record)


def _was_handled(record: logging.LogRecord) -> bool:
    """Return whether a library's own handler has seen the record. The caller may have it too."""
    logger = logging.getLogger(record.name)
    while logger.parent is not None:
        if any(type(handler) is not logging.NullHandler for handler in logger.handlers):
            return True
        logger = logger.parent
    return False


def _log(fields: dict[str, Any], only_root: bool) -> None:
    logging.getLogger(None if only_root else fields["name"]).handle(logging.makeLogRecord(fields))
