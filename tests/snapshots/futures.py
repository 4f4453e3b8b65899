"""Play, save and play on; then restore elsewhere, play the same actions, and compare."""

import os
from functools import partial
from unittest import mock

import cloudpickle
from gymnasium.vector.utils import batch_space

import stepwell
from stepwell._agents.cast import Casting
from stepwell._agents.world import build_world
from tests.support.stores import exactly

INLINE = {"backend": "inline", "workers": None}
OF_A_ROW = ("obs", "step_obs", "rewards", "terminated", "truncated", "first", "episode_returns")


def inline(env, count=1, **options):
    return stepwell.Pool(env, count, backend="inline", **options)


def world_of(factory):
    """What a `MultiAgentPool` runs as one env, and takes its checkpoints of."""
    return partial(build_world, factory, (), Casting(None, {}, {}, (), False))


def rows_of(batch):
    values = {name: getattr(batch, name) for name in (*OF_A_ROW, "episode_lengths")}
    infos = {"infos": [*map(dict, batch.infos)], "step_infos": [*map(dict, batch.step_infos)]}
    return exactly(values | infos)


def play(pool, steps, seed=0, policy=None, batch=None):
    """The batches, under actions that follow from the seed, or from the rows by `policy`."""
    space, batches = batch_space(pool.action_space, pool.num_envs), [batch]
    space.seed(seed)
    for _ in range(steps):
        batches.append(pool.step(policy(batches[-1]) if policy else space.sample()))
    return batches[1:]


def future_from(saved, env, options, steps, policy=None, pure_python=None):
    """In a pool with a past of its own, and with more workers than the one that saved."""
    setting = {} if pure_python is None else {"STEPWELL_PURE_PYTHON": pure_python}
    options = {"backend": "thread", "workers": 2} | options
    with mock.patch.dict(os.environ, setting), stepwell.Pool(env, 2, seed=2, **options) as pool:
        play(pool, 3, 2, policy, pool.reset())
        batch = pool.restore(saved)
        return [*map(rows_of, [batch, *play(pool, steps, 1, policy, batch)])]


def _future_from_pickle(blob):
    return future_from(*cloudpickle.loads(blob))


def assert_same_future(
    env,
    before=7,
    after=12,
    *,
    there=None,
    process=None,
    prepare=None,
    policy=None,
    pure_python=None,
    ends=True,
    **options,
):
    """Return the snapshots. `there` has the second pool's own options, and `process` runs it."""
    with stepwell.Pool(env, 2, seed=1, **{"backend": "inline"} | options) as pool:
        batch = pool.reset()
        if prepare:
            prepare(pool)
        batch = play(pool, before, 0, policy, batch)[-1]
        saved = pool.snapshot()
        batches = play(pool, after, 1, policy, batch)
    assert any(each.done.any() for each in batches) or not ends
    arguments = saved, env, options | (there or {}), after, policy, pure_python
    if process:
        found = process.submit(_future_from_pickle, cloudpickle.dumps(arguments)).result()
    else:
        found = future_from(*arguments)
    expected = map(rows_of, [batch, *batches])
    assert [step for step, rows in enumerate(expected) if rows != found[step]] == []
    return saved
