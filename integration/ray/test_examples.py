"""The examples and the manual's pages, as a user runs them."""

import re

import pytest

from tests.support.docs import assert_page_runs, pages_for
from tests.support.processes import ROOT, run_script

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def run(tmp_path, joined):
    def run(name, *arguments):
        source = (ROOT / "examples" / name).read_text()
        variables = {**joined, "OMP_NUM_THREADS": "1"}
        result = run_script(tmp_path, source, *arguments, env=variables, timeout=800)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize("where", ["process", "ray"])
def test_an_env_computes_its_rewards_with_ray_remote(run, where):
    output = run("slow_rewards.py", "--backend", where, "--steps", 2, "--seconds", 0)
    assert re.findall(r"paid (\d+)", output) == ["4", "4"]


def test_parallel_map_runs_in_rllibs_runners_while_they_hold_every_cpu(run):
    output = run("slow_rewards_rllib.py", "--iterations", 1, "--batch-size", 16, "--seconds", 0)
    (mean,) = re.findall(r"mean return (\S+) of 16, with 0 CPUs free", output)
    assert 0 < float(mean) <= 16


def test_rllib_learns_cartpole_on_the_gymnasium_adapter(run):
    means = re.findall(r"mean return (\S+)", run("rllib_cartpole.py"))
    assert float(means[0]) < 50
    assert float(means[-1]) >= 150


@pages_for("ray")
def test_the_page_runs(page, tmp_path, joined):
    assert_page_runs(page, tmp_path, env=joined, timeout=300)
