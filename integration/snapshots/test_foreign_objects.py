"""Objects of other libraries that an env may hold."""

import torch
from matplotlib.path import Path

from tests.snapshots.envs import Pushed
from tests.snapshots.futures import INLINE, assert_same_future, inline


class OnTensors(Pushed):
    def __init__(self):
        super().__init__()
        self.state, self.noise = torch.zeros(4), {"push": torch.Generator()}
        self.views = self.state[1::2], self.state.numpy()[2:]

    def push(self):
        self.state += torch.rand(4, generator=self.noise["push"])
        return sum(float(each.sum()) for each in self.views)


def test_tensors_stay_views_and_a_seed_renews_their_generators():
    saved, _ = assert_same_future(OnTensors, there=INLINE)
    with inline(OnTensors, 3) as pool:
        pool.restore(saved, seed=[1, 1, 2])
        same, twin, other = pool.call("push")
    assert same == twin != other


def test_a_shape_of_matplotlib_is_no_renderer():
    class Fenced(Pushed):
        def reset(self, *, seed=None, options=None):
            result = super().reset(seed=seed)
            self.fence = Path(self.np_random.random((3, 2)))
            return result

        def push(self):
            return self.fence.vertices.sum()

    assert_same_future(Fenced, there=INLINE)
