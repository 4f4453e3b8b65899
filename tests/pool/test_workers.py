"""What a worker process takes over from the caller, and what it does not."""

import gc
import os
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest
import threadpoolctl

import stepwell
from stepwell import UsageError
from tests.support.envs import Counter, Echo, send_by_value
from tests.support.processes import run_script

send_by_value(__name__)

LOCK = threading.Lock()


def test_locks_held_by_the_caller_are_not_inherited():
    def make():
        from tests.pool.test_workers import LOCK

        with LOCK:
            return Counter()

    with LOCK, stepwell.Pool(make, 2, workers=1) as pool:
        pool.reset()
        assert pool.step([0, 0]).obs.tolist() == [1, 1]


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "like_cuda.py").write_text(
        "import os\n_owner = None\n"
        "def use():\n    global _owner\n    _owner = _owner or os.getpid()\n"
        "    assert _owner == os.getpid()\n"
    )
    result = run_script(
        tmp_path,
        """
        import gymnasium, stepwell, like_cuda
        from tests.support.envs import Counter

        class Mine(Counter):
            def step(self, action):
                like_cuda.use()
                return super().step(action)

        print("once")
        like_cuda.use()
        gymnasium.register("Mine-v0", Mine, disable_env_checker=True)
        with stepwell.Pool([lambda: Mine(), "Mine-v0", lambda: gymnasium.make("Mine-v0")]) as pool:
            pool.reset()
            print(pool.step([0, 0, 0]).obs)
        """,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "once\n[1 1 1]\n", "")


def test_import_loads_nothing_heavy():
    code = "import sys; from stepwell import Pool; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"rich", "typer", "numba", "torch", "ray", "mujoco", "asyncio"}
    assert not loaded & {"stepwell._agents", "stepwell._episodes"}


def test_a_worker_loads_only_its_own_side_and_collects_garbage():
    with stepwell.Pool("CartPole-v1", 1) as pool:
        ((loaded, collects),) = pool.call(lambda env: ({*sys.modules}, gc.isenabled()))
    unused = "_pool.driver", "_envs.base", "_sources.compiled", "_agents", "_episodes"
    assert not loaded & {f"stepwell.{name}" for name in unused}
    assert collects


class Draws(Counter):
    def reset(self, **kwargs):
        obs, _ = super().reset(**kwargs)
        return obs, {"own": self.np_random.random(), "global": np.random.random()}


def test_global_generators_differ_between_workers_and_follow_the_seed(killable_backend):
    np.random.seed(0)
    with stepwell.Pool(Draws, 4, workers=4, backend=killable_backend) as pool:
        unseeded, seeded, again = (pool.reset(seed=seed).infos for seed in (None, 3, 3))
    assert seeded == again
    for infos in (unseeded, seeded):
        assert len({value for info in infos for value in info.values()}) == 8


@pytest.mark.parametrize("setting", [None, "2"])
def test_blas_threads_are_capped_unless_set(monkeypatch, setting):
    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    if setting:
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
    before = dict(os.environ), threadpoolctl.threadpool_info()
    with stepwell.Pool(Counter, 1) as pool:
        (libraries,) = pool.call(lambda env: threadpoolctl.threadpool_info())
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    expected = min(int(setting or 1), cores)
    assert libraries or sys.platform == "darwin"  # Apple's BLAS is not listed.
    assert all(library["num_threads"] == expected for library in libraries)
    assert (dict(os.environ), threadpoolctl.threadpool_info()) == before


def test_worker_env(killable_backend):
    options = {"workers": 2, "worker_env": lambda index: {"DEVICE": str(index)}}
    with stepwell.Pool(Counter, 3, backend=killable_backend, **options) as pool:
        assert pool.call(lambda env: os.environ["DEVICE"]) == ["0", "0", "1"]


def test_neighbours_share_nothing_that_their_factory_captured():
    env = Counter()
    with stepwell.Pool(lambda: env, 2, workers=1) as pool:
        pool.reset()
        assert pool.step([0, 0]).obs.tolist() == [1, 1]
    with pytest.raises(stepwell.EnvError, match="same env twice"):
        stepwell.Pool(lambda: env, 2, backend="inline")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "cartpole-v1"}, "Did you mean 'CartPole-v1'"),
        ({"env": "no_such_module:Env-v0"}, "cannot import 'no_such_module'"),
        ({"env": Counter()}, "already built"),
        ({"env": [Counter, lambda lock=LOCK: Counter()]}, "factory of env 1.*pickled"),
        ({"env": [Counter] * 3}, "list has 3 envs"),
        ({"num_envs": None}, "num_envs is required"),
        ({"num_envs": 0}, "1 or more"),
        ({"num_envs": 10**9}, "limit of 1,048,576"),
        ({"workers": 1.5}, "whole number"),
        ({"backend": "fork"}, "Choose from process"),
        ({"autoreset": gymnasium.vector.AutoresetMode.DISABLED}, "True or False"),
        ({"isolate_rng": "no"}, "True or False"),
        ({"on_error": "ignore"}, "'raise', 'restart' or 'replay'"),
        ({"step_timeout": 0}, "more than 0 seconds"),
        ({"step_timeout": 1, "backend": "thread"}, "can be killed"),
        ({"call_timeout": 1, "backend": "inline"}, "call_timeout needs a worker that can be"),
        ({"call_timeout": -1}, "call_timeout must be"),
        ({"initializer": "setup"}, "initializer must be a function"),
        ({"initializer": print, "backend": "thread"}, "initializer needs workers that are"),
        ({"initializer": LOCK.locked}, "initializer cannot be pickled"),
        ({"isolate_rng": True, "backend": "thread"}, "isolate_rng"),
        ({"worker_env": {"A": "1"}, "backend": "inline"}, "worker_env"),
        ({"worker_env": {"A": 1}}, "must hold strings"),
        ({"ray_options": {}}, "needs backend='ray'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        stepwell.Pool(**{"env": Counter, "num_envs": 2, **arguments})


def test_unequal_spaces_are_refused(backend):
    envs = [lambda size=size: Echo(gymnasium.spaces.Box(0, 1, (size,))) for size in (2, 2, 3)]
    with pytest.raises(stepwell.Error, match=r"env 2 .*\(3,\).*\(2,\)"):
        stepwell.Pool(envs, workers=2, backend=backend)


def test_a_program_whose_standard_streams_are_closed(tmp_path):
    source = """
        import os, stepwell
        os.close(0)
        os.close(2)
        with stepwell.Pool("CartPole-v1", 2) as pool:
            print(pool.reset().first)
    """
    assert run_script(tmp_path, source).stdout == "[ True  True]\n"


def test_a_registration_that_cannot_be_pickled_says_so():
    gymnasium.register("Locked-v0", lambda lock=LOCK: Counter())
    try:
        with pytest.raises(stepwell.EnvError, match=r"'Locked-v0' cannot be pickled.*lock"):
            stepwell.Pool("Locked-v0", 1)
    finally:
        del gymnasium.registry["Locked-v0"]


def test_the_command_lines_name_for_a_class_is_explained():
    with pytest.raises(stepwell.UsageError, match=r"from tests\.support\.envs import Counter"):
        stepwell.Pool("tests.support.envs:Counter", 1)
