"""The `stepwell` command. Each subcommand is a function in a file of its own."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from stepwell import __version__
from stepwell._cli.bench import bench
from stepwell._cli.check import check
from stepwell._cli.output import print_error
from stepwell._cli.run import run
from stepwell._cli.serve import serve
from stepwell._cli.show import show
from stepwell._errors import Error, UsageError

# What the parser raises. Typer does not export it, and its home differs between versions.
_ParseError: Any = typer.BadParameter.__base__

_app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_app.command()(run)
_app.command()(bench)
_app.command()(check)
_app.command()(show)
_app.command()(serve)


@_app.callback(invoke_without_command=True)
def _stepwell(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run many reinforcement-learning environments at once: fast, and without hangs."""
    if version or context.invoked_subcommand is None:
        print(f"stepwell {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit code: 2 for a wrong command line, 1 for a failure, 130 after Ctrl-C."""
    if hasattr(sys.stdout, "reconfigure"):  # Its encoding may be a code page that lacks a letter.
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:  # Given none, Typer on Windows would expand $NAME and * inside JSON.
        arguments = sys.argv[1:]
    try:
        code = _app(
            arguments, "stepwell", standalone_mode=False, help_option_names=["-h", "--help"]
        )
    except _ParseError as error:
        command = error.ctx.command_path if error.ctx else "stepwell"
        reason = error.format_message()
        return _refuse(f"{reason}{'' if reason[-1] in '.?' else '.'} See '{command} --help'.")
    except UsageError as error:
        return _refuse(str(error))
    except MemoryError:
        print_error("out of memory. Ask for fewer envs or episodes.")
        return 1
    except Error as error:
        print_error(str(error))
        return 1
    return int(code or 0)


def _refuse(reason: str) -> int:
    print_error(" ".join(reason.split()))
    return 2
