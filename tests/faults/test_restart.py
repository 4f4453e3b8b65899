"""`on_error="restart"`."""

import asyncio
import os
from functools import partial

import numpy as np
import pytest

import stepwell
from stepwell._transport.messages import Op
from tests.support.envs import Counter, Scripted, Walk, freeze, kill_own_process, pid, throw
from tests.support.marks import slow_if
from tests.support.processes import assert_ended
from tests.support.system import kill


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_failed_step_is_an_interrupted_row(backend, autoreset):
    envs = [partial(Scripted, throw, nth=3), Counter]
    options = {"on_error": "restart", "autoreset": autoreset, "workers": 1}
    with stepwell.Pool(envs, backend=backend, **options) as pool:
        pool.reset()
        pool.set_attr("gain", [5, 1])
        pool.step([0, 0])
        pool.step([0, 0])
        with pytest.warns(RuntimeWarning, match="(?s)env 0 failed in step.*Restarting env 0"):
            batch = pool.step([0, 0])
        assert batch.interrupted.tolist() == batch.truncated.tolist() == [True, False]
        assert (batch.step_obs.tolist(), batch.rewards.tolist()) == ([2, 3], [0, 1])
        assert (batch.episode_lengths[0], batch.episode_returns[0]) == (2, 10)
        assert (batch.obs[0], batch.first[0]) == ((0, True) if autoreset else (2, False))
        if not autoreset:
            pool.reset([0])
        batch = pool.step([0, 0])
        assert (batch.obs.tolist(), batch.rewards.tolist()) == ([1, 4], [5, 1])
        assert pool.stats().restarts.tolist() == [1, 0]


@pytest.mark.parametrize("script", [throw, kill_own_process, freeze])
def test_a_failed_autoreset_is_tried_again(killable_backend, tmp_path, script):
    envs = [partial(Counter, 3), partial(Scripted, script, "reset", 2, tmp_path / "once", 3)]
    options = {"workers": 2, "reset_timeout": 3 if script is freeze else None}
    with stepwell.Pool(envs, on_error="restart", backend=killable_backend, **options) as pool:
        pool.reset()
        with pytest.warns(RuntimeWarning, match="env 1") as warned:
            batches = [pool.step([0, 0]) for _ in range(7)]
    assert len(warned) == 1
    assert [b.step_obs.tolist() for b in batches] == [[t, t] for t in (1, 2, 3, 1, 2, 3, 1)]
    assert [b.terminated[1] for b in batches] == [b.terminated[0] for b in batches]
    assert not any(batch.interrupted.any() for batch in batches)


@pytest.mark.parametrize("script", [throw, kill_own_process])
@pytest.mark.parametrize("moment", ["reset", "step"])
@slow_if(lambda case: case.moment == "reset" and case.script is throw)
def test_the_third_failure_in_a_row_raises(killable_backend, script, moment):
    envs = [partial(Scripted, script, moment), Counter]
    with stepwell.Pool(envs, workers=1, on_error="restart", backend=killable_backend) as pool:

        def play():
            pool.reset()
            for _ in range(3):
                pool.step([0, 0])

        with (
            pytest.warns(RuntimeWarning, match="Restarting"),
            pytest.raises(stepwell.EnvError) as r,
        ):
            play()
        assert r.value.ids[0] == 0
        assert pool.stats().restarts[0] == 2


@pytest.mark.filterwarnings("ignore:(?s).*Restarting")
def test_a_good_step_forgives(backend):
    with stepwell.Pool(
        partial(Scripted, throw, nth=2), 1, on_error="restart", backend=backend
    ) as p:
        p.reset()
        assert [p.step([0]).interrupted[0] for _ in range(10)] == [False, True] * 5


@pytest.mark.filterwarnings("ignore:(?s).*Restarting")
def test_a_restarted_env_plays_new_episodes_and_keeps_its_attributes(killable_backend):
    def first_observations():
        with stepwell.Pool(Walk, 1, seed=0, on_error="restart", backend=killable_backend) as pool:
            firsts = [pool.reset().obs.item()]
            pool.set_attr("length", [77])
            for _ in range(2):
                (worker,) = pool.call(pid)
                kill(worker)
                assert_ended([worker])
                batch = pool.step([0])
                assert (batch.interrupted[0], batch.step_obs.item()) == (True, firsts[-1])
                firsts.append(batch.obs.item())
            assert pool.get_attr("length") == [77]
        return firsts

    firsts = first_observations()
    assert len(set(firsts)) == 3
    assert firsts == first_observations()


@pytest.mark.filterwarnings("ignore:(?s).*Restarting")
def test_each_new_worker_draws_new_global_numbers(killable_backend):
    with stepwell.Pool(Counter, 1, seed=0, on_error="restart", backend=killable_backend) as pool:
        pool.reset()
        draws = []
        for _ in range(2):
            with pytest.raises(stepwell.WorkerDied):
                pool.call(kill_own_process)
            pool.reset()
            draws += pool.call(lambda env: np.random.random())
    assert draws[0] != draws[1]


@pytest.mark.filterwarnings("ignore:(?s).*Restarting")
def test_next_step_autoreset_resets_a_lost_env_once(killable_backend, tmp_path):
    envs = [Counter, partial(Scripted, kill_own_process, once=tmp_path / "once")]
    options = {"workers": 1, "on_error": "restart", "autoreset": False}
    with stepwell.Pool(envs, backend=killable_backend, **options) as pool:
        view = pool._internals.fixed_view(Op.STEP_OR_RESET)
        view.reset()
        batches = [view.step([0, 0]) for _ in range(4)]
        assert [b.interrupted.tolist() for b in batches[:2]] == [[False, True], [True, False]]
        assert [b.obs.tolist() for b in batches[2:]] == [[0, 1], [1, 2]]
        assert pool.get_attr("resets") == [1, 1]


@pytest.mark.filterwarnings("ignore:(?s).*Restarting")
def test_a_worker_that_cannot_load_the_spaces_is_not_restarted_for_ever(killable_backend, tmp_path):
    broken = tmp_path / "broken"

    def load():
        if broken.exists():
            os._exit(5)

    class Fragile:
        def __reduce__(self):
            return load, ()

    def make():
        env = Counter()
        env.metadata = {"fragile": Fragile()}
        return env

    with stepwell.Pool(make, 1, on_error="restart", backend=killable_backend) as pool:
        broken.touch()
        with pytest.raises(stepwell.WorkerDied):
            pool.call(kill_own_process)
        with pytest.raises(stepwell.WorkerDied, match="code 5"):
            pool.reset()


def test_a_new_env_does_not_answer_a_call_for_one_that_was_lost():
    envs = [Counter, partial(Scripted, kill_own_process)]
    with stepwell.Pool(envs, workers=1, on_error="restart") as pool:
        pool.reset()
        pool.step([0], [0])
        with pytest.warns(RuntimeWarning, match="Restarting env 1"):
            pool.step([0], [1])
        pool.set_attr("gain", [7], [0])
        with pytest.raises(stepwell.WorkerDied, match="Reset env 0") as caught:
            pool.get_attr("t", [0])
        assert (caught.value.ids, caught.value.culprits) == ([0], [])
        pool.reset([0])
        assert pool.get_attr("gain", [0]) == [7]


def test_a_single_env_says_that_its_step_was_interrupted():
    async def step_twice(pool):
        async with pool.acquire() as env:
            await env.reset()
            return [await env.step(0) for _ in range(2)]

    env = partial(Scripted, throw, nth=2)
    with stepwell.Pool(env, 1, backend="thread", on_error="restart") as pool:
        single = pool.env(0)
        single.reset()
        with pytest.warns(RuntimeWarning, match="Restarting"):
            runs = [single.step(0) for _ in range(2)], asyncio.run(step_twice(pool))
    for whole, cut in runs:
        assert (whole[3:], cut[3:]) == ((False, {"t": 1}), (True, {"interrupted": True}))
