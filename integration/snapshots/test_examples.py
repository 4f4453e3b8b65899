"""The examples that use snapshots."""

import pytest
import torch

from tests.support.processes import ROOT, run_script, started_script, wait_until


def source(example):
    return (ROOT / "examples" / f"{example}.py").read_text()


@pytest.mark.timeout(400)
def test_ppo_that_is_killed_and_resumed_ends_with_the_same_weights(tmp_path):
    ppo, options = source("ppo"), ["--max-steps=2560", "--num-envs=4", "--epochs=4"]
    run_script(tmp_path, ppo, *options, "--checkpoint=unbroken.pt")
    # It waits after its third update, so that the kill cannot come too late.
    last_line = "draft.replace(args.checkpoint)"
    waiting = ppo.replace(last_line, f"{last_line}; steps == 384 and input(open('third', 'w'))")
    with started_script(tmp_path, waiting, *options, "--checkpoint=broken.pt", stdin=-1):
        wait_until((tmp_path / "third").exists, 90)
    resumed = run_script(tmp_path, ppo, *options, "--checkpoint=broken.pt")
    assert resumed.stdout.startswith("resumed at step 384"), resumed.stderr
    unbroken, broken = (torch.load(tmp_path / name) for name in ("unbroken.pt", "broken.pt"))
    assert broken["steps"] == 2560
    for network in ("actor", "critic"):
        torch.testing.assert_close(broken[network], unbroken[network], rtol=0, atol=0)


def test_the_tree_search_balances_the_pole(tmp_path):
    result = run_script(tmp_path, source("tree_search"))
    assert result.stdout == "the pole stood for 100 steps\n", result.stderr
