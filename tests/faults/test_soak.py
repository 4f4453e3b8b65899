"""A short run of the soak program."""

import json

import pytest

from tests.support.marks import needs_signals
from tests.support.processes import run_script


@pytest.mark.slow
@needs_signals
def test_soak(tmp_path):
    source = """
        import json
        from tests.faults.soak import soak
        print(json.dumps(soak(seconds=6, seed=1, gap=0.2)))
    """
    result = run_script(tmp_path, source, timeout=110)
    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stdout)
    assert counts["rows checked"] > 0
    assert counts["workers killed"] > 0
    assert counts["stall warnings"] > 0
