"""Builds each C file of the package as an extension module, where there is a compiler.

`_name.c` lies beside `name.py`, the general path, which runs where the extension is missing.
"""

import sys
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

SOURCE = Path("src")
NO_EXTENSION = "stepwell: {name} was not compiled ({error}). Slower Python will run instead."
# C11 with its atomics, and no fused multiply and add, since NumPy has none.
FLAGS = ["-std=c11", "-ffp-contract=off"]
MSVC_FLAGS = ["/std:c11", "/experimental:c11atomics", "/fp:precise"]
IS_WINDOWS = sys.platform == "win32"


class BuildIfPossible(build_ext):
    def build_extension(self, extension: Extension) -> None:
        is_msvc = self.compiler.compiler_type == "msvc"
        extension.extra_compile_args = MSVC_FLAGS if is_msvc else FLAGS
        try:
            super().build_extension(extension)
        except (BaseError, CCompilerError) as error:
            message = NO_EXTENSION.format(name=extension.name, error=error)
            print(message, file=sys.stderr)
            try:  # pip hides what a build prints unless it fails.
                Path("CONOUT$" if IS_WINDOWS else "/dev/tty").write_text(f"\n{message}\n")
            except OSError:
                return


def extension_of(source: Path) -> Extension:
    return Extension(
        ".".join(source.relative_to(SOURCE).with_suffix("").parts),
        [str(source)],
        include_dirs=[str(SOURCE), numpy.get_include()],
        depends=sorted(map(str, SOURCE.rglob("*.h"))),
        libraries=["ws2_32"] if IS_WINDOWS else [],
        optional=True,
    )


setup(
    ext_modules=[extension_of(source) for source in sorted(SOURCE.rglob("*.c"))],
    cmdclass={"build_ext": BuildIfPossible},
)
