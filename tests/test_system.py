"""Only `_system` knows which operating system it runs on."""

import ast
import re

from tests.support.processes import ROOT

SOURCE = ROOT / "src" / "stepwell"
OF_ONE_SYSTEM = re.compile(
    r"""(
        stepwell\._system\.(posix|windows) | sys\.platform | os\.(name|uname|sysconf) | platform
        | fcntl | msvcrt | psutil | resource | select | signal | termios | win32\w+
        | os\.(fork|register_at_fork|kill|killpg|pipe|eventfd|sched_\w+|set_blocking)
        | faulthandler\.register | ctypes\.(WinDLL|windll)
    )(\.|$)""",
    re.VERBOSE,
)


def system_uses(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from filter(OF_ONE_SYSTEM.match, (each.name for each in names))
            case ast.ImportFrom(module, names):
                yield from filter(OF_ONE_SYSTEM.match, (f"{module}.{each.name}" for each in names))
            case ast.Attribute(ast.Name("os" | "sys" | "ctypes" | "faulthandler" as module), name):
                yield from filter(OF_ONE_SYSTEM.match, [f"{module}.{name}"])
            case ast.Constant(str(text)) if text.startswith(("/proc/", "/dev/", "/sys/")):
                yield text


def test_the_search_finds_each_kind_of_use():
    source = "import fcntl, os; from stepwell._system import posix, pipes; sys.platform, '/proc/1'"
    assert {*system_uses(source)} == {"fcntl", "stepwell._system.posix", "sys.platform", "/proc/1"}


def test_no_other_package_uses_what_only_some_systems_have():
    found = [
        (path.relative_to(SOURCE).as_posix(), use)
        for path in SOURCE.rglob("*.py")
        if not path.is_relative_to(SOURCE / "_system")
        for use in system_uses(path.read_text(encoding="utf-8"))
    ]
    assert not found
