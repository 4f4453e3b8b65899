"""`stepwell check` finds each fault, and no other."""

import json

import pytest

from stepwell._cli import checkup
from tests.support.stores import command
from tests.support.system import LINUX, WINDOWS


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    """Windows that end by their steps alone, so that a busy machine changes no finding."""
    monkeypatch.setattr(checkup, "_WINDOW_STEPS", 200)
    monkeypatch.setattr(checkup, "_WINDOW_SECONDS", 100)


CAN_WEIGH = LINUX or WINDOWS
UNSEEDED = {"seed": "failed", "neighbours": "skipped"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "expected", "words"),
    [
        ("Sound", {}, "A step takes"),
        ("Sound", {}, "draws from no global generator"),
        ("OutOfBounds", {"spaces": "failed"}, "at step 6, obs[0] is 6.0, outside -5.0 to 5.0"),
        ("WrongShape", {"spaces": "failed"}, "obs has shape (2,)"),
        ("PaysNaN", {"rewards": "failed"}, "The reward is nan at step 3"),
        ("SeesNaN", {"spaces": "failed"}, "at step 1, obs[0] is nan"),
        ("IgnoresSeed", UNSEEDED, "super().reset(seed=seed)"),
        ("Remembers", UNSEEDED, "Something outlasts an episode"),
        ("RandomAtBirth", UNSEEDED, "in another process: obs differs at step 1"),
        ("DrawsGlobally", {}, "draws from numpy.random,"),
        ("SeedsGlobally", {}, "from random,"),
        ("SharesState", {"neighbours": "warning", "snapshot": "warning"}, "workers=num_envs"),
        ("WithFile", {}, "WithFile.logs['steps'] cannot be copied (it is an open file), but"),
        ("ReadsTheClock", UNSEEDED | {"snapshot": "warning"}, "obs differs at step 1 from there"),
        ("Leaks", {"memory": "warning"}, "kB a step" if CAN_WEIGH else "cannot be measured"),
    ],
)
def test_findings(env, expected, words, capsys):
    code, out, _ = command(capsys, "check", f"tests.cli.faulty:{env}", "--json")
    report = json.loads(out)
    found = {each["check"]: each["status"] for each in report["findings"]}
    if not CAN_WEIGH and "memory" in found:
        expected = expected | {"memory": "skipped"}
    assert {check: status for check, status in found.items() if status != "ok"} == expected
    assert words in out
    assert (code, report["fit"]) == ((1, False) if "failed" in expected.values() else (0, True))
    assert all(
        each["fix"] for each in report["findings"] if each["status"] in ("failed", "warning")
    )


def test_an_env_that_cannot_be_built(capsys):
    code, out, _ = command(capsys, "check", "tests.cli.faulty:Unbuildable")
    assert code == 1
    assert out.startswith("failed  build  It cannot be built")
    assert 'raise OSError("no [red]licence")' in out
    assert out.endswith("is not fit for a pool yet.\n")


def test_an_env_that_hangs(capsys):
    code, out, _ = command(capsys, "check", "tests.cli.faulty:Hangs", "--timeout", 0.5)
    assert code == 1
    assert "raise --timeout" in " ".join(out.split())
