"""Every version must read the stores in format_2/. They were written once: never rewrite them."""

import dataclasses
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import stepwell
from stepwell._episodes.arguments import Wanted
from stepwell._episodes.storing import open_store
from tests.pool.test_objectives import PAID, idle, traders
from tests.support.stores import Scripted, assert_same, contents, file_of, reader_in_the_docs

FIXTURE = Path(__file__).parent / "format_2" / "tasks"
SEEDS = [11, 7]
TASKS = [{"question": "é?", "grid": np.eye(2), "level": 1}, {"question": "", 2: (None,)}]


@dataclasses.dataclass
class Rules:
    words: set


def expected(index):
    """Two groups of two. Episode 2 failed in its third step, and episode 3 in its reset."""
    steps = (3, 3, 2, 0)[index]
    ragged = np.fromiter((np.arange(t + 1) for t in range(steps)), object)
    extras = {"tokens": ragged, "state": {"hc": (np.ones((steps, 2)), np.zeros(steps, "f4"))}}
    return stepwell.Episode(
        index=index,
        seed=SEEDS[index // 2],
        obs=np.arange(steps + 1) if steps else None,
        infos=[{"t": t} for t in range(steps + 1)] if steps else [],
        actions=np.ones(steps, np.int64),
        rewards=np.arange(steps) / 2,
        extras=extras if steps else {},
        terminated=steps == 3,
        truncated=steps < 3,
        group=index // 2,
        task=TASKS[index // 2],
        error=None if steps == 3 else f"ValueError: no step {steps}",
    )


def write(folder, words="abc", **changes):
    """Add the missing episodes."""
    options = {"seed": SEEDS, "group_size": 2, "tasks": TASKS, **changes}
    kwargs = {"rules": Rules(set(words))}
    with (
        stepwell.Pool(lambda rules: Scripted(), 1, backend="inline", env_kwargs=kwargs) as pool,
        open_store(folder, pool, Wanted(4, **options), None, resume=True) as writer,
    ):
        for index in writer.missing(4):
            writer.write(index, [expected(index)])


def test_it_opens():
    assert_same(stepwell.EpisodeStore(FIXTURE), map(expected, range(4)))


def test_rewards_with_several_objectives(tmp_path):
    fixture = FIXTURE.with_name("objectives")
    assert_same([episode.rewards for episode in stepwell.EpisodeStore(fixture)], [PAID])
    assert reader_in_the_docs()(file_of(fixture, 0))[0]["total_reward"] == [6, -3, 0]
    folder = shutil.copytree(fixture, tmp_path / "copy")
    with traders() as pool:
        assert len(stepwell.collect(pool, idle, episodes=2, store=folder, resume=True)) == 2


def test_a_failed_decision_and_an_agent_that_earned_without_moving():
    failed, idler = stepwell.EpisodeStore(FIXTURE.with_name("unfinished"))
    decision = stepwell.Decision(np.int64(1), {"value": np.float32(0.5)})
    assert_same(
        [failed],
        [dataclasses.replace(expected(2), agent="a", index=0, group=0, failed_decision=decision)],
    )
    assert (idler.agent, len(idler), idler.total_reward) == ("b", 0, 2.5)


def test_it_resumes(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    file_of(folder, 2).unlink()
    write(folder, seed=None, tasks=[dict(reversed(task.items())) for task in TASKS])
    assert_same(stepwell.EpisodeStore(folder), map(expected, range(4)))


def test_it_is_still_written_as_it_was(tmp_path):
    def members(path):  # The compressed bytes depend on the version of zlib.
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    write(tmp_path)
    for index in range(4):
        assert members(file_of(tmp_path, index)) == members(file_of(FIXTURE, index))
        assert json.loads(members(file_of(tmp_path, index))["header.json"])["format"] == 2
    assert (tmp_path / "store.json").read_text() == (FIXTURE / "store.json").read_text()


@pytest.mark.parametrize("index", range(4))
def test_the_reader_in_the_docs_reads_it(index):
    [found] = reader_in_the_docs()(file_of(FIXTURE, index))
    wanted = {key: value for key, value in vars(expected(index)).items() if key != "index"}
    assert_same([found[key] for key in wanted], wanted.values())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"group_size": 4}, "group_size was 2 and is now 4"),
        ({"tasks": None}, "the tasks were 2 and are now none"),
        ({"tasks": TASKS * 2}, "the tasks were 2 and are now 4"),
        ({"tasks": TASKS[::-1]}, "the tasks differ in content or order"),
        ({"tasks": [{**TASKS[0], "grid": -np.eye(2)}, TASKS[1]]}, "the tasks differ"),
        ({"tasks": [{}, {"check": len}]}, r"tasks\[1\]\['check'\] is a builtins"),
        ({"seed": [11, 8]}, r"seed\[1\] was 7 and is now 8"),
        ({"seed": 11}, "seed was a list of 2 and is now no list"),
        ({"words": "abd"}, r"rules was '<Rules sha256:\w+>' and is now"),
    ],
)
def test_another_collection_is_refused(tmp_path, change, words):
    write(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(stepwell.UsageError, match=words):
        write(tmp_path, **change)
    assert contents(tmp_path) == before


def test_a_stored_list_of_seeds_can_be_too_short(tmp_path):
    with pytest.raises(stepwell.UsageError, match="too short for 4 episodes"):
        write(tmp_path, seed=[11])
