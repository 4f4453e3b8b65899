"""The file of `stepwell run --tasks`: JSON Lines, with an object on each."""

import gzip
import io
import json
import zlib
from typing import Any

from stepwell._errors import UsageError
from stepwell._store.folder import check_path, open_when_free

_ADVICE = 'Write one JSON object on each line, such as {"level": 3}.'


def read_tasks(name: str) -> list[dict[str, Any]]:
    try:
        with open_when_free(check_path(name, "--tasks needs the path of a file"), "rb") as file:
            data = file.read()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        text = data.decode(json.detect_encoding(data))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{name} is a damaged gzip file ({error}). Make it again.") from None
    except OSError as error:
        raise UsageError(f"cannot read the tasks in {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{name}, line {number}, is not {error.encoding.upper()} text. "
            "Save the file as UTF-8, or unpack it if it is an archive other than gzip."
        ) from None
    # Not `splitlines`, which also breaks at characters that may stand inside a JSON string.
    lines = enumerate(io.StringIO(text, newline=None), 1)
    tasks = [_parse(line, f"{name}, line {number},") for number, line in lines if line.strip()]
    if not tasks:
        raise UsageError(f"{name} holds no tasks. {_ADVICE}")
    return tasks


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        if isinstance(task := json.loads(line), dict):
            return task
        problem = "is not an object"
    except json.JSONDecodeError as error:
        problem = f"is not JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})"
    except (ValueError, RecursionError) as error:
        problem = f"cannot be read ({error})"
    raise UsageError(f"{where} {problem}: {line.strip()!r:.60}. {_ADVICE}")
