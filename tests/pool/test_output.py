"""What an env says reaches the user, and `stats` says where the time went."""

import logging
import sys
import threading
import warnings
from functools import partial

import pytest

import stepwell
from tests.support.envs import Counter, Scripted, send_by_value
from tests.support.processes import run_script

send_by_value(__name__)


def chatter(env):
    print("printed é")
    aside = threading.Thread(target=print, args=["aside"], kwargs={"file": sys.stderr})
    aside.start()
    aside.join()
    warnings.warn("warned", FutureWarning, stacklevel=1)
    logging.getLogger("simulator").info("logged %d%%", 5)
    logging.getLogger("simulator").debug("too detailed")


@pytest.mark.parametrize("moment", ["init", "step", "close"])
def test_prints_warnings_and_logs_reach_the_program(backend, moment, capsys, caplog):
    caplog.set_level(logging.INFO)

    def play():
        with stepwell.Pool(partial(Scripted, chatter, moment), 1, backend=backend) as pool:
            pool.reset()
            pool.step([0])
            assert len(caplog.records) == (moment != "close")  # By the time that the call returns.

    with pytest.warns(FutureWarning, match="warned") as warned:
        play()
    assert warned[0].filename == __file__
    assert capsys.readouterr() == ("printed é\n", "aside\n")
    assert caplog.record_tuples == [("simulator", logging.INFO, "logged 5%")]


def test_in_a_plain_script_each_is_shown_once(tmp_path):
    result = run_script(
        tmp_path,
        """
        import logging, warnings, stepwell
        from tests.support.envs import Counter

        def speak(env):
            print("printed")
            warnings.warn("war" + "ned")
            logging.getLogger("simulator").warning("logged")

        with stepwell.Pool(Counter, 2, workers=2) as pool:
            pool.call(speak)
        """,
    )
    assert result.stdout.count("printed") == result.stderr.count("logged") == 2
    assert result.stderr.count("warned") == 1


def test_a_worker_prints_in_the_encoding_that_the_program_has_chosen(tmp_path):
    source = """
        import sys, stepwell

        sys.stdout.reconfigure(encoding="utf-8")
        stepwell.parallel_map(print, ["é日"])
    """
    result = run_script(tmp_path, source, env={"PYTHONIOENCODING": "cp1252"}, encoding="utf-8")
    assert (result.stdout, result.stderr) == ("é日\n", "")


def test_an_env_that_prints_for_ever_still_times_out(killable_backend, capsys):
    def babble(env):
        while not threading.Event().wait(0.001):
            print("still here")

    with stepwell.Pool(
        partial(Scripted, babble), 1, step_timeout=0.5, backend=killable_backend
    ) as p:
        p.reset()
        with pytest.raises(stepwell.EnvTimeout):
            p.step([0])
    assert "still here" in capsys.readouterr().out


@pytest.mark.parametrize("where", ["process", "thread", "inline"])
def test_breakpoint_works_inline_and_says_so_elsewhere(tmp_path, where, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    source = """
        import io, sys, stepwell
        from tests.support.envs import Counter

        class Curious(Counter):
            def step(self, action):
                secret = 41
                breakpoint()
                return super().step(action)

        sys.stdin = io.StringIO("p secret + 1\\ncontinue\\n" * 2)
        with stepwell.Pool(Curious, 1, backend=sys.argv[1]) as pool:
            pool.reset()
            try:
                pool.step([0])
            except stepwell.EnvError as error:
                print(error)
            secret = 76
            breakpoint()
            pass
    """
    stdout = run_script(tmp_path, source, where).stdout
    assert ("(Pdb) 42" if where == "inline" else "backend='inline' to debug") in stdout
    assert "(Pdb) 77" in stdout  # The program's own breakpoints are left alone.


def test_stats(backend):
    slow = partial(Scripted, lambda env: threading.Event().wait(0.05))
    with stepwell.Pool([partial(Counter, 2)] * 19 + [slow], workers=2, backend=backend) as pool:
        pool.reset()
        for _ in range(5):
            pool.step([0] * 20)
        stats = pool.stats()
    assert (stats.steps.tolist(), stats.episodes.tolist()) == ([5] * 20, [2] * 19 + [0])
    assert 0.05 <= stats.step_seconds[19] <= stats.seconds
    assert 0 < stats.wait_seconds <= stats.seconds
    assert 0 < stats.worker_load[1] <= 1
    lines = [line.split() for line in str(stats).splitlines()]
    assert lines[0][:3] == ["env", "steps", "episodes"]
    assert ["19", "5", "0"] in [line[:3] for line in lines]
    assert lines[-2][:3] == ["all", "100", "38"]
