"""`python -m benchmarks SUITE...` prints each suite's table; `--publish` puts it in the docs too.

A suite is a module here with a function `report()` that returns Markdown, or `Figure`s.
"""

import argparse
import importlib

from benchmarks.tables import markdown, publish


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=["pool"], metavar="SUITE")
    parser.add_argument("--publish", action="store_true", help="also rewrite the tables in docs/")
    arguments = parser.parse_args()
    for suite in arguments.suites:
        report = markdown(suite, importlib.import_module(f"benchmarks.{suite}").report())
        print(report, end="\n\n", flush=True)
        if arguments.publish:
            publish(suite, report)


if __name__ == "__main__":
    main()
