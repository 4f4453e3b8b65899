"""A torch model that one of the user's modules makes at its import."""

import importlib
import sys

import pytest
import torch

import stepwell

SOURCE = """
import torch
from tests.support.envs import Counter

NET, LAZY = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout()), None
torch.nn.init.ones_(NET[0].weight), torch.nn.init.zeros_(NET[0].bias)

def train():
    torch.nn.init.constant_(NET[0].weight, 3)

def lazy():
    global LAZY
    LAZY = LAZY or torch.nn.Linear(1, 1)
    return LAZY

class Env(Counter):
    def judge(self):
        return NET[0](torch.ones(1)).item(), lazy().in_features
"""


@pytest.fixture
def judged(tmp_path, monkeypatch):
    (tmp_path / "judged.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("judged")
    del sys.modules["judged"]


def test_one_that_the_program_has_changed_raises_unless_the_initializer_changes_it(judged):
    judged.lazy()
    with stepwell.Pool(judged.Env, 1) as pool:
        assert pool.call("judge") == [(1, 1)]
    judged.train()
    with pytest.raises(stepwell.EnvError, match=r"judged\.NET has another value.*initializer="):
        stepwell.Pool(judged.Env, 1)
    with stepwell.Pool(judged.Env, 1, initializer=judged.train) as pool:
        assert pool.call("judge") == [(3, 1)]


def test_so_does_another_in_its_place(judged):
    judged.NET = torch.nn.Linear(1, 1)
    with pytest.raises(stepwell.EnvError, match=r"judged\.NET has another value"):
        stepwell.Pool(judged.Env, 1)
