"""A setting that stays behind in the caller gets a warning, and nothing else does."""

import importlib
import os
import sys
import textwrap
import warnings

import pytest

import stepwell
from stepwell.compat.gymnasium import VectorEnv
from tests.support.envs import Counter, kill_own_process
from tests.support.processes import run_script

MODULES = {
    "my_settings": """
        import dataclasses, os, time, uuid

        FRICTION = 1.0
        LEVELS = ["easy"]
        CONFIG = {"physics": {"gravity": 9.8}, "started": time.time()}
        OVERRIDES = {}
        SPEED = float(os.environ.get("SPEED", 1))
        MODE = "train"
        UNTOUCHED, SET_BY_THE_ENV = 1, 1

        class Rules:
            lives = 3
            built = 0
            metadata = {"render_fps": 30}

        @dataclasses.dataclass
        class Options:
            size: int = 4
            run: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

        OPTIONS = Options()
        STARTED, PID = time.time(), os.getpid()
        LOG = f"run-{PID}.log"
        name = str(PID)
        COUNT = 0
        SEEN = []
        CACHE = {}
        TABLE = None
        DEVICE = "none"

        def set_mode(mode):
            global MODE
            MODE = mode

        def use():
            global COUNT, TABLE
            COUNT += 1
            Rules.built += 1
            SEEN.append(COUNT)
            if COUNT not in CACHE:
                CACHE[COUNT] = 1
            if TABLE is None:
                TABLE = [1, 2]
    """,
    "my_late_settings": "WIND = 0",
    "my_unused_settings": "RATE = 0",
    "my_env": """
        import my_settings
        from my_settings import STARTED
        from tests.support.envs import Counter

        class Env(Counter):
            def __init__(self):
                super().__init__()
                my_settings.DEVICE = "cpu"

            def step(self, action):
                import my_late_settings

                self.gain = my_settings.FRICTION + my_late_settings.WIND
                return super().step(action)
    """,
    "my_program": """
        import my_env, my_late_settings, my_settings, my_unused_settings

        def configure():
            my_settings.FRICTION = 0.25
            my_settings.LEVELS.append("hard")
            my_settings.CONFIG["physics"]["gravity"] = 1.6
            my_settings.OVERRIDES.update(fog=True)
            my_settings.SPEED = 2.0
            my_settings.set_mode("test")
            my_settings.Rules.lives = 1
            my_settings.OPTIONS.size = 8
            my_late_settings.WIND = 5
            my_unused_settings.RATE = 1
            my_unused_settings.name = "not that of my_settings"
    """,
}


@pytest.fixture
def program(tmp_path, monkeypatch):
    for name, source in MODULES.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    program = importlib.import_module("my_program")
    program.my_settings.use()
    program.configure()
    yield program
    for name in MODULES:
        del sys.modules[name]


def play(program, **options):
    with (
        warnings.catch_warnings(record=True, action="always") as warned,
        stepwell.Pool(program.my_env.Env, 2, workers=2, **options) as pool,
    ):
        pool.reset()
        return pool.step([0, 0]).rewards.tolist(), [str(each.message) for each in warned]


def test_what_gymnasium_writes_into_an_envs_metadata_is_no_setting(program):
    rules = program.my_settings.Rules
    rules.metadata["autoreset_mode"], rules.metadata["render_fps"] = "NextStep", 60
    _, (early, _) = play(program)
    assert "Rules.metadata['render_fps'] is 60 here" in early
    assert "autoreset_mode" not in early


def test_each_setting_is_named_once_and_no_other_value(program):
    rewards, (early, late) = play(program)
    assert rewards == [1, 1]
    assert early.splitlines()[1:-1] == [
        "  my_settings.FRICTION is 0.25 here, but 1.0 in the worker",
        "  my_settings.LEVELS is ['easy', 'hard'] here, but ['easy'] in the worker",
        "  my_settings.CONFIG['physics']['gravity'] is 1.6 here, but 9.8 in the worker",
        "  my_settings.OVERRIDES['fog'] is True here, but not set in the worker",
        "  my_settings.SPEED is 2.0 here, but 1.0 in the worker",
        "  my_settings.MODE is 'test' here, but 'train' in the worker",
        "  my_settings.Rules.lives is 1 here, but 3 in the worker",
        "  my_settings.OPTIONS.size is 8 here, but 4 in the worker",
    ]
    assert "initializer=" in early
    assert "my_late_settings.WIND is 5 here, but 0" in late


def test_with_an_initializer_the_settings_hold_and_nothing_warns(program):
    assert play(program, initializer=program.configure) == ([5.25, 5.25], [])


def test_an_initializer_sets_the_scripts_own_variables_also_in_a_successor(tmp_path):
    source = """
        import os, stepwell
        from tests.support.envs import Counter

        MODEL, CONFIG, LATER = None, {"size": 1}, 0

        class Env(Counter):
            lives = 3

            def __init__(self):
                super().__init__()
                self.seen = MODEL, CONFIG["size"], self.lives

        def prepare():
            global MODEL
            MODEL, CONFIG["size"], Env.lives = "loaded", 2 + LATER, 9

        with stepwell.Pool(Env, 2, workers=1, initializer=prepare) as pool:
            LATER = 7
            print(*pool.get_attr("seen"), *pool.call(lambda env: LATER))
            try:
                pool.call(lambda env: os._exit(1))
            except stepwell.WorkerDied:
                pool.reset()
                print(pool.get_attr("seen")[1], MODEL)
    """
    result = run_script(tmp_path, source)
    seen = "('loaded', 2, 9)"
    assert (result.stdout, result.stderr) == (f"{seen} {seen} 7 7\n{seen} None\n", "")


def needs_a_resolver():
    if "RESOLVER" not in os.environ:
        raise LookupError("no resolver")
    return Counter()


def test_an_env_that_lacks_its_set_up_is_pointed_to_the_initializer(killable_backend):
    with pytest.raises(stepwell.EnvError, match=r"(?s)no resolver.*pass it as initializer="):
        stepwell.Pool(needs_a_resolver, 1, backend=killable_backend)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:worker 0")
def test_an_initializer_that_fails(killable_backend, tmp_path):
    def prepare():
        (tmp_path / "once").mkdir()
        os.environ["RESOLVER"] = "1"

    options = {"initializer": prepare, "backend": killable_backend}
    with stepwell.Pool(needs_a_resolver, 1, on_error="restart", **options) as pool:
        with pytest.raises(stepwell.WorkerDied):
            pool.call(kill_own_process)
        with pytest.raises(stepwell.WorkerDied, match=r"(?s)in the initializer.*FileExistsError"):
            pool.reset()  # It is not tried for ever.
    with pytest.raises(stepwell.EnvError, match="the initializer failed: FileExists") as caught:
        stepwell.Pool(needs_a_resolver, 1, **options)
    assert isinstance(caught.value.__cause__, FileExistsError)


def test_asking_an_adapter_for_a_fork_gets_a_warning():
    with pytest.raises(RuntimeWarning, match=r"context='fork' has no effect.*initializer="):
        VectorEnv([Counter], context="fork")
