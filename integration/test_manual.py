"""The pages of the manual, and the adapters' surface, that need the optional libraries."""

from tests.support.docs import assert_page_runs, pages_for
from tests.support.processes import ROOT, run_script
from tests.support.surface import assert_pinned, surface


@pages_for("libraries")
def test_page(page, tmp_path):
    assert_page_runs(page, tmp_path)


def test_names_and_signatures_of_adapters():
    lines = [*surface("stepwell.compat.dm_env"), *surface("stepwell.compat.sb3")]
    assert_pinned(lines, ROOT / "tests" / "surface" / "adapters.txt")


def test_the_typed_program_with_the_adapters_of_other_libraries(tmp_path):
    source = (ROOT / "tests" / "typed" / "program.py").read_text()
    result = run_script(tmp_path, source, "--other-libraries")
    assert result.returncode == 0, result.stderr
