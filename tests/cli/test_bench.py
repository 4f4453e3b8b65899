"""`stepwell bench`. The search is tested on made-up rates, since real ones are noisy."""

import json

import pytest

import stepwell
import tests.support.envs
from stepwell._bench import search as searching
from stepwell._bench.contenders import random_actions
from stepwell._bench.search import Shape, search
from tests.support.stores import command


def test_the_line_that_it_prints_makes_a_pool(capsys):
    sizes = "--num-envs", 2, "--max-envs", 4, "--seconds", 0.2, "--policy-ms", 0.1
    arguments = "bench", "tests.support.envs:Counter", "--kwargs", '{"length": 3}', *sizes
    code, out, _ = command(capsys, *arguments)
    assert code == 0
    for contender in ("stepwell, lockstep", "AsyncVectorEnv", "SyncVectorEnv", "ceiling  "):
        assert contender in out
    names = {"stepwell": stepwell, "tests": tests}
    exec(out.splitlines()[-1], names)
    with names["pool"] as pool:
        assert stepwell.evaluate(pool, episodes=1).mean == 3


def test_json(capsys):
    sizes = "--num-envs", 1, "--max-envs", 1, "--seconds", 0.1
    facts = json.loads(command(capsys, "bench", "CartPole-v1", *sizes, "--json")[1])
    assert len(facts["comparison"]) == 4
    assert all(rate > 0 for rate in facts["comparison"].values())
    assert facts["best"] in facts["trials"]
    assert facts["code"].startswith('stepwell.Pool("CartPole-v1", num_envs=1, ')


def test_an_env_with_no_action_space_is_refused():
    with pytest.raises(stepwell.UsageError, match="stepwell run"):
        random_actions(stepwell.ObjectSpace(), 2)


@pytest.fixture
def landscape(monkeypatch):
    """Lets a test say how fast each shape is. The pools are real, but all run inline."""
    monkeypatch.setattr(searching.machine, "usable_cores", lambda: 2)

    def pool(env, num_envs, *, backend="process", workers=2, **options):
        if backend == "thread" and env == "unsafe":
            raise stepwell.UsageError("no threads")
        made = stepwell.Pool(tests.support.envs.Counter, num_envs, backend="inline")
        vars(made._internals.origin).update(backend=backend, workers=workers)
        return made

    def run(rate, env="safe", seconds=100):
        def lap(pool, recv, policy_seconds):
            return lambda _: rate(
                pool._internals.origin.backend, pool._internals.origin.workers, pool.num_envs, recv
            )

        monkeypatch.setattr(searching, "pool_lap", lap)
        return search(env, {}, policy_seconds=0, max_envs=100, seconds=seconds)

    monkeypatch.setattr(searching, "Pool", pool)
    return run


def test_the_search_climbs_to_the_best(landscape):
    def waiting(backend, workers, num_envs, recv):
        return workers * min(num_envs, 64) * (1 + (backend == "thread")) * (1 + (recv == 16))

    findings = landscape(waiting)
    assert (findings.best.shape, findings.best.recv) == (Shape("thread", 8, 64), 16)
    assert findings.best.steps_per_second == pytest.approx(8 * 64 * 4)
    assert findings.complete


def test_a_gain_within_the_noise_changes_nothing(landscape):
    best = landscape(lambda backend, workers, count, recv: 10_000 + count + (recv or 0)).best
    assert (best.shape, best.recv) == (Shape("process", 2, 16), None)


def test_a_backend_that_is_refused_is_passed_over(landscape):
    findings = landscape(lambda backend, *_: 1 + (backend == "inline"), env="unsafe")
    assert findings.best.shape == Shape("inline", 1, 16)
    assert {each.failure for each in findings.trials} == {None, "no threads"}


def test_the_search_stops_when_the_time_is_up(landscape):
    findings = landscape(lambda *_: 1, seconds=0)
    assert (len(findings.trials), findings.complete) == (1, False)
