"""`xla()` under `jit` and `lax.scan`, against EnvPool's own and against the adapter's `step`."""

from contextlib import closing
from functools import partial

import envpool as real
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from stepwell import Pool, UsageError
from stepwell.compat import envpool
from tests.support.envs import Counter, Echo, Scripted, throw

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@pytest.fixture(params=["cpu", "gpu"])
def either_callback(request, monkeypatch):
    """The callback that an accelerator gets runs on the CPU too."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)


def scan(envs, actions):
    handle, _, _, step = envs.xla()
    return jax.jit(partial(jax.lax.scan, step))(handle, actions)[1]


def assert_same(these, those):
    assert jax.tree.structure(these) == jax.tree.structure(those)
    for this, that in zip(jax.tree.leaves(these), jax.tree.leaves(those), strict=True):
        np.testing.assert_array_equal(this, that, strict=True)


@pytest.mark.parametrize("env_type", ["gymnasium", "dm"])
def test_a_scan_gives_envpools_results(env_type, either_callback):
    config = {"num_envs": 3, "seed": 5, "max_episode_steps": 4}
    actions = np.random.default_rng(0).integers(0, 3, (12, 3), np.int32)
    theirs = real.make("Catch-v0", env_type, **config)
    with closing(envpool.make("Catch-v0", env_type, **config)) as ours:
        theirs.reset(), ours.reset()
        assert_same(jax.tree.leaves(scan(ours, actions)), jax.tree.leaves(scan(theirs, actions)))


@pytest.mark.parametrize("task", ["CartPole-v1", "Pong-v5", "HalfCheetah-v5", "BipedalWalker-v3"])
def test_the_results_have_envpools_types(task):
    def types(envs):
        actions = np.zeros((2, *envs.action_space.shape), envs.spec.action_spec().dtype)
        with jax.enable_x64():  # EnvPool refuses MuJoCo's actions as float32.
            handle, _, _, step = envs.xla()
            return jax.eval_shape(step, handle, actions), actions

    expected, actions = types(real.make_gymnasium(task, num_envs=2))
    with closing(envpool.make_gymnasium(task, num_envs=2)) as ours:
        assert types(ours)[0] == expected
        ours.reset()
        assert scan(ours, actions[None])[4]["elapsed_step"].tolist() == [[1, 1]]


def test_a_python_env_gives_the_adapters_results():
    space = spaces.Dict(point=spaces.Box(0, 1, (2,)), choice=spaces.Discrete(3))
    actions = {"point": np.full((4, 2, 2), 0.5, np.float32), "choice": np.ones((4, 2), np.int32)}
    pool = Pool(partial(Echo, space), 2, workers=1)
    with closing(envpool.make_gymnasium(pool)) as envs:
        envs.reset()
        obs, *_, info = scan(envs, actions)
        assert_same(obs, actions)
        assert info["elapsed_step"][:, 0].tolist() == [1, 2, 3, 4]


def test_send_and_recv_in_async_mode():
    pool = Pool(partial(Counter, 99), 4, backend="thread")
    with closing(envpool.make_gymnasium(pool, batch_size=2)) as envs:
        handle, recv, send, _ = envs.xla()

        def act(handle, _):
            handle, (obs, *_, info) = recv(handle)
            return send(handle, jnp.zeros(2, int), info["env_id"]), (info["env_id"], obs)

        envs.async_reset()
        ids, obs = jax.lax.scan(act, handle, length=10)[1]
        for env in range(4):
            assert obs[ids == env].tolist() == list(range((ids == env).sum()))


def test_a_failure_is_an_exception_with_its_text(tmp_path, either_callback):
    failing = partial(Scripted, throw, nth=2, once=tmp_path / "once")
    with closing(envpool.make_gymnasium(Pool([Counter, failing], backend="inline"))) as envs:
        envs.reset()
        with pytest.raises(Exception, match=r"env 1 failed in step\(\): KeyError: 'level'"):
            jax.block_until_ready(scan(envs, np.zeros((3, 2), np.int32)))
        envs.reset()
        assert scan(envs, np.zeros((3, 2), np.int32))[0].tolist() == [[1, 1], [2, 2], [3, 3]]
        handle, _, _, step = envs.xla()
        with pytest.raises(Exception, match="batch_size=2 rows, but only 1"):
            jax.block_until_ready(step(handle, jnp.zeros(1, int), jnp.array([0])))


def test_a_step_whose_result_is_unused_is_made_all_the_same(either_callback):
    with closing(envpool.make_gymnasium(Pool(partial(Counter, 99), 2, backend="inline"))) as envs:
        envs.reset()
        handle, _, _, step = envs.xla()
        jax.jit(lambda handle: step(handle, jnp.zeros(2, int)) and None)(handle)
        jax.effects_barrier()
        assert step(handle, np.zeros(2, np.int32))[1][0].tolist() == [2, 2]


def test_observations_that_are_no_arrays_are_refused():
    pool = Pool(partial(Echo, spaces.Text(3)), 1, backend="inline")
    with closing(envpool.make_gymnasium(pool)) as envs, pytest.raises(UsageError, match="numbers"):
        envs.xla()
