"""Through the adapter, each family of EnvPool's tasks has EnvPool's very arrays."""

from contextlib import closing

import envpool as real
import numpy as np
import pytest
from envpool.registration import registry

from integration.adapters.test_envpool import numbers, outline
from stepwell.compat import envpool
from tests.support.adapters import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def one_task_of_each_kind():
    """Kinds differ in their family, or in having arrays whose spaces do not tell their dtypes."""
    classes = {spec[:2]: task for task, spec in reversed(registry.specs.items())}
    kinds = {}
    for (family, name), task in reversed(classes.items()):
        kinds.setdefault((family, name if "jumanji" in family or "2048" in name else ""), task)
    return list(kinds.values())


def legal_actions(space):
    space.seed(0)
    return np.array([space.sample(), space.sample()])


@pytest.mark.parametrize("task", one_task_of_each_kind())
def test_results_are_envpools(task, monkeypatch):
    monkeypatch.setattr("stepwell._sources.compiled.has_engine", lambda task: False)
    if "vizdoom" in registry.specs[task][0]:
        pytest.skip("EnvPool's own constructor sometimes waits for ever for the game, in C")
    for env_type in ("gymnasium", "dm"):
        try:
            theirs = real.make(task, env_type, num_envs=2)
        except (ImportError, RuntimeError) as error:  # Procgen needs Qt, and Sudoku its puzzles.
            pytest.skip(f"EnvPool cannot run it here: {error}")
        if theirs.config["max_num_players"] > 1:
            pytest.skip("a pool has one row per env")
        actions = legal_actions(theirs.spec.action_space)
        with closing(envpool.make(task, env_type, num_envs=2, num_threads=1)) as ours:
            results = [(each.reset(), each.step(actions)) for each in (ours, theirs)]
        if env_type == "dm" and "info:elapsed_step" in theirs._state_keys:
            for timestep in results[1]:  # The task's own count, from -1, hides the pool's.
                timestep.observation.elapsed_step[:] += 1
        assert outline(results[0]) == outline(results[1])
        assert_same(*(tuple(map(numbers, each)) for each in results))
