"""A setting that stays behind in the caller gets a warning, and nothing else does."""

import importlib
import sys
import textwrap
import warnings

import pytest

import stepwell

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

        @dataclasses.dataclass
        class Options:
            size: int = 4
            run: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

        OPTIONS = Options()
        STARTED, PID = time.time(), os.getpid()
        LOG = f"run-{PID}.log"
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
