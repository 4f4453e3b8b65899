"""`stepwell run`, and what all commands do with a wrong command line."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepwell
from stepwell._cli.returns import _bars
from tests.support.marks import slow_if
from tests.support.processes import ROOT, press_ctrl_c, started_script
from tests.support.stores import command
from tests.support.system import WINDOWS

MINE = """
import os, time
from tests.support.envs import Counter
from tests.support.system import LIBC

print("importing")
not_callable = 3

def make(length=3):
    os.write(1, b"building\\n")
    return Counter(length)

def act(batch):
    LIBC.puts(b"acting")
    return [1] * len(batch)

def dawdle(batch):
    print("playing", flush=True)
    while True:  # Python notices a signal that comes just before a sleep only after it.
        time.sleep(0.01)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_things.py").write_text(MINE)
    (tmp_path / "my_typo.py").write_text("def f(:\n")
    (tmp_path / "my_needy.py").write_text("import no_such_library\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    sys.modules.pop("my_things", None)


def stepwell_command(*arguments, **variables):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        # With -P the working directory is not on the path, as for the installed command.
        [sys.executable, "-P", "-m", "stepwell", *arguments],
        env={**os.environ, "PYTHONPATH": paths, **variables},
        capture_output=True,
        encoding=variables.get("PYTHONIOENCODING"),
        text=True,
    )


def test_json_is_all_that_stdout_holds(folder):
    arguments = "--policy", "my_things:act", "--kwargs", '{"length": 5}', "--episodes", "1"
    result = stepwell_command("run", "my_things:make", *arguments, "--json")
    facts = json.loads(result.stdout)
    assert (facts["episodes"], facts["steps"], facts["mean_return"]) == (1, 5, 5)
    assert (facts["backend"], facts["return_interval"]) == ("process", [None, None])
    assert facts["steps_per_second"] > 0
    assert all(word in result.stderr for word in ("importing", "building", "acting"))


def test_the_report_is_plain_where_the_output_is():
    arguments = "run", "CartPole-v1", "--seed", "4", "--backend", "inline"
    result = stepwell_command(*arguments, PYTHONIOENCODING="ascii")
    with stepwell.Pool("CartPole-v1", 3, backend="inline") as pool:
        expected = stepwell.evaluate(pool, episodes=100, seed=4)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"Return  mean {expected.mean:.4g}  (95% interval" in result.stdout
    assert sum(int(line.split()[-1]) for line in result.stdout.splitlines() if "#" in line) == 100


POLYGLOT = """
class Teller:
    def __init__(self, word):
        self.word = word

    def reset(self):
        print(self.word)
        return self.word

    def step(self, action):
        return self.word, 1, True, {}

def answer(batch):
    return ["ja"] * len(batch)
"""


@pytest.mark.parametrize(
    ("code_page", "shown"), [("cp1252", r"é\u65e5 $PATH ~ *"), ("cp932", r"\xe9日 $PATH ~ *")]
)
@slow_if(lambda case: case.code_page == "cp932" and not WINDOWS)
def test_other_scripts_in_paths_and_text_under_a_legacy_code_page(
    code_page, shown, tmp_path, monkeypatch
):
    (here := tmp_path / "Zoë's 実験 и [1]").mkdir()
    (here / "сказка.py").write_text(POLYGLOT)
    monkeypatch.chdir(here)
    kwargs = json.dumps({"word": "é日 $PATH ~ *"}, ensure_ascii=False)
    options = "--kwargs", kwargs, "--policy", "сказка:answer", "--out", "κ λ", "--episodes", "1"
    ran = stepwell_command("run", "сказка:Teller", *options, PYTHONIOENCODING=code_page)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.startswith(shown)
    assert stepwell.EpisodeStore("κ λ")[0].obs[0] == "é日 $PATH ~ *"
    told = stepwell_command("show", "κ λ", "--episode", "0", PYTHONIOENCODING=code_page)
    assert (told.returncode, told.stderr) == (0, "")
    assert f"env     {shown}\n" in told.stdout


def test_several_agents_have_a_mean_return_too(capsys):
    arguments = "tests.agents.games:Comings", "--backend", "inline", "--episodes", 2, "--json"
    assert json.loads(command(capsys, "run", *arguments)[1])["mean_return"] == (5 + 2 + 2) / 3


def test_the_seed_that_is_printed_repeats_the_run(capsys):
    def run(*more):
        fixed = "Pendulum-v1", "--backend", "inline", "--episodes", 2, "--max-episode-steps", 7
        return json.loads(command(capsys, "run", *fixed, "--json", *more)[1])

    first = run()
    again = run("--seed", first["seed"], "--num-envs", 1)
    assert (again["mean_return"], again["steps"]) == (first["mean_return"], 14)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("rnu", "No such command"),
        ("run", "ENV"),
        ("run Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("run [/red]", "'[/red]'"),
        ("run CartPole-v1 --episode 3", "--episodes"),
        ("run CartPole-v1 --episodes 0", "--episodes"),
        ("run CartPole-v1 --seed -1", "--seed"),
        ("run CartPole-v1 --num-envs 9999999999", "limit"),
        ("run CartPole-v1 --backend fork", "process, thread"),
        ("run CartPole-v1 --kwargs {a:1}", "not JSON"),
        ("run CartPole-v1 --kwargs '{a:1}'", "shell has removed the double quotes"),
        ("run CartPole-v1 --kwargs [1]", "JSON object"),
        ('run CartPole-v1 --kwargs {"gravity":1} --workers 1', "keyword argument 'gravity'"),
        ("run CartPole-v1 --policy act", "module:function"),
        ("run CartPole-v1 --policy my_things:acts", "Did you mean 'act'"),
        ("run my_things.py", "my_things:make_env"),
        ("run my_things.py:make", "Write my_things:make"),
        (r"run envs\mine.py:make", "Write envs.mine:make."),
        (r"run C:\Users\Zoë\mine.py:make", "Write mine:make, and run this in the folder"),
        (r"run C:\Users\Zoë\mine.py", "mine:make_env, and run this in the folder"),
        (r"run CartPole-v1 --policy C:\act.py", "module:function"),
        ("run ../mine.py:make", "Write mine:make, and run this in the folder"),
        ("run :make", "must start with a module"),
        ("run my_thing:make", "Did you mean 'my_things'"),
        ("run json.decodr:f", "Did you mean 'json.decoder'"),
        ("bench tests.agents.games:Comings --num-envs 1", "`stepwell run` plays it"),
        ("run my_things:Nothing-v0", "no env with the id"),
        ("run my_things:not_callable", "function or a class"),
        ("run builtins:dict --backend inline", "not an env"),
        ("run my_typo:f", "my_typo.py, line 1"),
        ("run my_needy:f", "no_such_library"),
        ("bench Cartpole-v1", "Did you mean"),
        ("bench CartPole-v1 --policy-ms nan", "--policy-ms"),
        ("bench CartPole-v1 --seconds inf", "--seconds"),
        ("check Cartpole-v1", "Did you mean"),
        ("check CartPole-v1 --timeout 0", "--timeout"),
    ],
)
def test_a_wrong_command_line_gets_one_line(line, words, folder, capsys):
    code, _, error = command(capsys, *line.split())
    assert (code, error.count("\n")) == (2, 1)
    assert words in error


def test_an_error_of_the_env_comes_with_its_traceback(capsys):
    code, _, error = command(capsys, "run", "tests.cli.faulty:Unbuildable", "--backend", "inline")
    assert (code, "raise OSError" in error) == (1, True)


def test_ctrl_c_ends_it_quietly(folder):
    script = """
        import signal, sys, stepwell._cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(stepwell._cli.main())
    """
    arguments = "run", "CartPole-v1", "--workers", 1, "--policy", "my_things:dawdle"
    with started_script(folder, script, *arguments) as process:
        assert "playing\n" in process.stdout
        press_ctrl_c(process.pid)
        _, error = process.communicate()
    assert (process.returncode, error.strip()) == (130, "")


@given(
    st.lists(st.floats(width=32), min_size=1, max_size=30)
    | st.lists(st.integers(0, 40).map(lambda n: 1 + n * 2.0**-52), min_size=20)
)
def test_the_histogram_counts_every_episode(returns):
    bars = _bars(np.array(returns))
    assert sum(bars.values()) == len(returns)
    assert len(bars) <= 11
