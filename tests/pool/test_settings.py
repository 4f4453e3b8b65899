"""What a program has set in its own modules reaches its workers."""

import importlib
import logging
import multiprocessing
import os
import re
import site
import sys
import textwrap
import threading
from functools import partial

import numpy as np
import pytest

import stepwell
from stepwell._values.settings import Settings
from stepwell.compat.gymnasium import VectorEnv
from tests.support.envs import Counter, kill_own_process
from tests.support.marks import only_windows
from tests.support.processes import run_script

MODULES = {
    "my_settings": """
        import dataclasses, enum, functools, logging, os, pathlib, random, re, threading, time, uuid
        import numpy as np

        FRICTION = 1.0
        LEVELS = ["easy"]
        CONFIG = {"physics": {"gravity": 9.8}, "started": time.time()}
        OVERRIDES = {}
        SPEED = float(os.environ.get("SPEED", 1))
        MODE = "train"
        PHYSICS = CONFIG["physics"]
        LIMITS = {"speed": SPEED, "size": 1}
        HOOKS = {"log": print, "rate": 1}
        EASY, HARD = {"walls": 1}, {"walls": 9}
        ACTIVE = EASY
        PLUGINS, TASKS, TAGS = [], [], {"a", "b"}
        WEIGHTS, FOLDER = np.zeros(2), pathlib.Path("here")
        ANSWER, LOG = re.compile("a"), logging.getLogger("settings")
        DEVICE, CHOSEN, _private = "none", None, 0

        class Rules:
            lives, JUDGE = 3, None

            @classmethod
            def judge(cls):
                cls.JUDGE = cls.JUDGE or threading.Lock()
                return cls.JUDGE

        class Kind(enum.Enum):
            SMALL, LARGE = 1, 2

        @dataclasses.dataclass
        class Options:
            size: int = 4
            run: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

        @dataclasses.dataclass(frozen=True, slots=True)
        class Frozen:
            size: int

        OPTIONS, FROZEN, KIND = Options(), Frozen(1), Kind.SMALL

        TABLE, WORDS = np.zeros(600_000), {f"{number:999}" for number in range(5000)}

        def sparse(scale=1):
            return 0 * scale

        def dense(scale=2):
            return 1 * scale

        REWARD, SHAPING, ON_STEP = sparse, {"bonus": sparse}, None

        def scaled(factor):
            return lambda: factor

        REWARDS, STAGES, BY_CLASS, RULES, SQUASH = {}, [sparse], {}, Rules, np.tanh
        BOUND, SCALED, PAIR = functools.partial(dense, 3), scaled(1), (Options(), sparse)
        DOOMED, LAZY, METHOD, LATE_RNG = 1, None, None, None
        RNG, LEGACY = np.random.default_rng(0), np.random.RandomState()
        PLAIN, FREE, FREE_PLAIN = random.Random(), np.random.default_rng(), random.Random()
        _rng, _options = RNG, PAIR[0]

        def set_mode(mode):
            global MODE
            MODE = mode

        MODEL, CONNECTION, PARTS = None, None, {"critic": None, "session": None}

        def load_model():
            global MODEL
            MODEL = threading.Lock()

        def load_critic():
            PARTS["critic"] = threading.Lock()

        def bonus():
            return 1 if MODEL and PARTS["critic"] else 0

        def connect():
            global CONNECTION
            CONNECTION = threading.Lock()

        def connection():
            if CONNECTION is None:
                connect()
            return CONNECTION

        def session():
            if PARTS["session"] is None:
                PARTS["session"] = threading.Lock()
            return PARTS["session"]
    """,
    "my_late_settings": "WIND = 0",
    "my_plugin": """
        import my_settings

        class Bonus:
            def __init__(self):
                self.size = 6

            def get(self):
                return self.size

        assert "plugin" not in my_settings.REWARDS
        my_settings.REWARDS["plugin"] = Bonus
        my_settings.STAGES.append(Bonus)
    """,
    "my_unused_settings": "RATE = 0",
    "my_env": """
        import my_settings
        from my_settings import FRICTION
        from tests.support.envs import Counter

        assert "env" not in my_settings.PLUGINS
        my_settings.PLUGINS.append("env")
        TWICE = 2 * my_settings.SPEED

        def drag(friction=FRICTION):
            return friction

        def picky():
            assert my_settings.MODE == "train"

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
            my_settings.LIMITS["size"] = 9
            my_settings.HOOKS["rate"] = 2
            my_settings.CONFIG.pop("started", None)
            my_settings.ACTIVE, my_settings.CHOSEN = my_settings.HARD, my_settings.Options(2)
            my_settings.FROZEN, my_settings.KIND = my_settings.Frozen(2), my_settings.Kind.LARGE
            my_settings.FOLDER /= "below"
            my_settings.WEIGHTS[0] = my_settings._private = 1
            my_settings.TASKS[:] = [{"number": number} for number in range(3000)]
            my_settings.TAGS.add("c")
    """,
}


@pytest.fixture
def program(tmp_path, monkeypatch):
    for name, source in MODULES.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    program = importlib.import_module("my_program")
    program.configure()
    yield program
    for name in MODULES:
        sys.modules.pop(name, None)


def read(env, expression):
    return eval(expression, {**sys.modules, "sys": sys, "np": np})


def test_a_worker_has_the_callers_settings(program):
    expressions = [
        "my_settings.FRICTION, my_settings.LEVELS, my_settings.CONFIG, my_settings.OVERRIDES",
        "my_settings.SPEED, my_settings.MODE, my_settings.Rules.lives, my_settings.OPTIONS",
        "my_settings.EASY, my_settings.HARD, my_settings.ACTIVE is my_settings.HARD",
        "my_settings.CHOSEN, my_settings.FROZEN, my_settings.KIND, my_settings.FOLDER",
        "my_settings.WEIGHTS.tolist(), my_settings.TASKS, sorted(my_settings.TAGS)",
        "my_settings.PHYSICS is my_settings.CONFIG['physics'], my_settings.PLUGINS",
        "my_env.FRICTION, my_env.drag(), my_late_settings.WIND, my_settings.HOOKS['rate']",
    ]
    with stepwell.Pool(program.my_env.Env, 1) as pool:
        pool.reset()
        assert pool.step([0]).rewards.tolist() == [5.25]
        for expression in expressions:
            assert pool.call(read, expression) == [read(None, expression)], expression
        assert pool.call(read, "my_settings._private") == [0]
        assert pool.call(read, "'my_unused_settings' in sys.modules") == [False]


def test_a_function_that_was_put_into_a_module_is_carried_or_raises_when_called(program):
    settings, lock, factor = program.my_settings, threading.Lock(), 7
    settings.REWARD, settings.SHAPING["bonus"] = settings.dense, lambda: np.sqrt(factor**2)
    settings.Rules.bonus, settings.ON_STEP = lambda self: 5, lambda: lock.locked()
    expression = "[(s.REWARD(), s.SHAPING['bonus'](), s.Rules().bonus()) for s in [my_settings]]"
    with stepwell.Pool(program.my_env.Env, 1) as pool:
        assert pool.call(read, expression) == [[(2, 7, 5)]]
        with pytest.raises(stepwell.UsageError, match=r"my_settings\.ON_STEP.*initializer="):
            pool.call(read, "my_settings.ON_STEP()")


def test_registries_partials_tuples_deletions_and_seeds_are_carried(program):
    s, plugin = program.my_settings, importlib.import_module("my_plugin")
    s.REWARDS["main"], s.BY_CLASS[s.Rules], s.RULES, s.SQUASH = s.dense, 4, s.Options, np.sqrt
    s.STAGES += [partial(s.dense, scale=5), s.Rules]
    s.BOUND, s.SCALED, s.METHOD = partial(s.dense, 8), s.scaled(2), plugin.Bonus().get
    s.PAIR[0].size, s.PAIR = 11, (s.PAIR[0], s.dense)
    del s.DOOMED, s.Rules.lives
    s.RNG.random(), s.LEGACY.seed(3), s.PLAIN.seed("three")
    s.LATE_RNG = np.random.default_rng(4)
    s.ANSWER, s.LOG, s.LAZY = re.compile("b", re.I), logging.getLogger("run"), logging.getLogger()
    expressions = [
        "s.ANSWER.findall('aB'), s.LOG.name, s.LAZY is logging.root",
        "list(s.REWARDS), s.REWARDS['main'](), s.REWARDS['plugin']().size, s.BY_CLASS[s.Rules]",
        "len(s.STAGES), s.STAGES[1].__name__, s.STAGES[2](), s.STAGES[3] is s.Rules",
        "s.RULES is s.Options, s.SQUASH(9), s.BOUND(), s.SCALED(), s.METHOD()",
        "s._options.size, s.PAIR[0] is s._options, s.PAIR[1]()",
        "hasattr(s, 'DOOMED'), hasattr(s.Rules, 'lives')",
        "s._rng.random(), s.LEGACY.rand(), s.PLAIN.random(), s.LATE_RNG.random()",
    ]
    with stepwell.Pool(program.my_env.Env, 1) as pool:
        for expression in map("(lambda s: ({}))(my_settings)".format, expressions):
            assert pool.call(read, expression) == [read(None, expression)], expression
        for unseeded in ("my_settings.FREE.random()", "my_settings.FREE_PLAIN.random()"):
            assert pool.call(read, unseeded) != [read(None, unseeded)]


def test_a_name_that_an_edited_file_has_gained_is_not_taken_for_deleted(program):
    with stepwell.Pool(program.my_env.Env, 1) as pool:
        pool.reset()
        with open(program.my_settings.__file__, "a") as file:
            file.write("\nNEW = 3\n")
        with pytest.raises(stepwell.WorkerDied):
            pool.call(lambda env: __import__("os")._exit(1))
        pool.reset()
        expected = [(3, program.my_settings.FRICTION)]
        assert pool.call(read, "my_settings.NEW, my_settings.FRICTION") == expected
    with stepwell.Pool(program.my_env.Env, 1) as pool:
        assert pool.call(read, "my_settings.NEW") == [3]


def test_what_cannot_be_sent_raises_with_its_name(program, monkeypatch):
    s, lock = program.my_settings, threading.Lock()
    edits = {"LAZY": np.ones(600_000), "OVERRIDES": {"a": np.ones(600_000)}, "FRICTION": lock}
    edits |= {"STAGES": [s.sparse, lock], "BOUND": partial(s.dense, lock), "RNG": s.FREE}
    edits |= {"CHOSEN": [np.ones(600_000)], "METHOD": [s.Frozen(size) for size in range(3000)]}
    with stepwell.Pool(program.my_env.Env, 1) as pool:
        for name, value in edits.items():
            with monkeypatch.context() as patch:
                patch.setattr(s, name, value)
                with pytest.raises(stepwell.UsageError, match=rf"my_settings\.{name} has"):
                    pool.call(lambda env, settings: settings.around(print), Settings.here())


def test_an_object_in_place_of_none_raises_unless_each_process_makes_its_own(program):
    s = program.my_settings
    s.connection(), s.Rules.judge(), s.session()
    with stepwell.Pool(program.my_env.Env, 1) as pool:
        made = "[s.connection(), s.Rules.judge(), s.session()]"
        assert pool.call(read, f"(lambda s: all({made}))(my_settings)") == [True]
        s.load_critic()
        with pytest.raises(stepwell.UsageError, match=r"my_settings\.PARTS has"):
            pool.call(lambda env, settings: settings.around(print), Settings.here())
    s.load_model()
    with pytest.raises(stepwell.EnvError, match=r"my_settings\.MODEL has.*initializer="):
        stepwell.Pool(program.my_env.Env, 1)

    def load():
        from my_env import my_settings

        my_settings.load_model(), my_settings.load_critic()

    with stepwell.Pool(program.my_env.Env, 1, initializer=load) as pool:
        assert pool.call(read, "my_settings.bonus()") == [1]


def test_an_edit_to_a_value_too_large_to_send_raises_unless_the_initializer_makes_it(program):
    def edit():
        from my_env import my_settings

        my_settings.TABLE[12345] = 1

    edit()
    with pytest.raises(stepwell.EnvError, match=r"my_settings\.TABLE.*initializer="):
        stepwell.Pool(program.my_env.Env, 1)
    with stepwell.Pool(program.my_env.Env, 1, initializer=edit) as pool:
        assert pool.call(read, "my_settings.TABLE.sum()") == [1]
        program.my_settings.WORDS.pop()
        with pytest.raises(stepwell.UsageError, match=r"my_settings\.WORDS"):
            pool.call(lambda env, settings: settings.around(print), Settings.here())


def test_an_initializer_comes_afterwards_and_appends_nothing_twice(program):
    def prepare():
        import my_program

        seen = my_program.my_settings.FRICTION
        my_program.configure()
        my_program.my_settings.FRICTION = seen * 2

    with stepwell.Pool(program.my_env.Env, 1, initializer=prepare) as pool:
        found = pool.call(read, "my_settings.FRICTION, my_settings.LEVELS")
    assert found == [(0.5, ["easy", "hard"])]


def test_what_is_computed_from_worker_env_stays_the_workers_own(program):
    with stepwell.Pool(program.my_env.Env, 1, worker_env={"SPEED": "7"}) as pool:
        found = pool.call(read, "my_settings.SPEED, my_env.TWICE, my_settings.LIMITS")
        assert found == [(7.0, 14.0, {"speed": 7.0, "size": 9})]
        assert pool.call(read, "my_settings.FRICTION") == [0.25]


@only_windows("names of environment variables that ignore case")
def test_worker_env_may_spell_a_name_in_small_letters(program):
    with stepwell.Pool(program.my_env.Env, 1, worker_env={"speed": "7"}) as pool:
        assert pool.call(read, "my_settings.SPEED") == [7.0]


def test_a_process_that_an_env_spawns_has_the_settings_of_its_worker(program):
    source = "(lambda it: (it.FRICTION, it.SPEED))(__import__('my_settings'))"

    def in_child(env):
        with multiprocessing.get_context("spawn").Pool(1) as children:
            return children.apply(eval, [source])

    with stepwell.Pool(program.my_env.Env, 1, worker_env={"SPEED": "7"}) as pool:
        assert pool.call(in_child) == [(0.25, 7.0)]


def test_a_project_may_lie_in_the_folder_of_its_virtual_environment(program, monkeypatch):
    monkeypatch.setattr(site, "PREFIXES", [os.path.dirname(program.my_settings.__file__)])
    assert "my_settings" in Settings.here().files


def test_later_settings_can_hold_for_one_function_or_for_good(program):
    def use(env, settings):
        look = partial(read, env, "my_settings.FRICTION, my_settings.LEVELS[:], my_settings.DEVICE")
        found = [settings.around(look)(), look()]
        settings.apply()
        return [*found, look()]

    with stepwell.Pool(program.my_env.Env, 1) as pool:
        program.my_settings.FRICTION = 3
        program.my_settings.LEVELS.pop()
        new, old = (3, ["easy"], "cpu"), (0.25, ["easy", "hard"], "cpu")
        assert pool.call(use, Settings.here()) == [[new, old, new]]


def test_a_constructor_that_fails_names_the_settings_and_no_value(program):
    program.my_settings.MODE = "a secret"
    with pytest.raises(stepwell.EnvError, match=r"these settings.*my_settings\.MODE") as caught:
        stepwell.Pool(program.my_env.picky, 1)
    assert "a secret" not in str(caught.value)


def test_the_interpreters_settings_travel():
    digits, depth = sys.get_int_max_str_digits(), sys.getrecursionlimit()
    expression = "len(str(7**6000)), sys.getrecursionlimit(), np.geterr()['over']"
    try:
        sys.set_int_max_str_digits(0)
        sys.setrecursionlimit(4321)
        with np.errstate(over="raise"), stepwell.Pool(Counter, 1) as pool:
            found = pool.call(read, expression)
    finally:
        sys.set_int_max_str_digits(digits)
        sys.setrecursionlimit(depth)
    assert found == [(5071, 4321, "raise")]


def test_what_is_set_before_an_import_holds_during_it(tmp_path):
    (tmp_path / "sizes.py").write_text("SIZE = 1\nARGS = None")
    (tmp_path / "maze.py").write_text("import sizes\n_AREA = sizes.SIZE ** 2")
    source = """
        import dataclasses, sizes, stepwell

        @dataclasses.dataclass
        class Args:
            rate: float

        sizes.SIZE, sizes.ARGS = 3, Args(0.5)
        import maze

        with stepwell.Pool("CartPole-v1", 1) as pool:
            print(*pool.call(lambda env: (maze._AREA, maze.sizes.ARGS)))
    """
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("(9, Args(rate=0.5))\n", "")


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
