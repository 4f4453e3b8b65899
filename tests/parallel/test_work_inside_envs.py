"""An env may start whatever a script may, with the script's own functions."""

from tests.support.processes import assert_ended, run_script
from tests.support.system import WINDOWS

SCRIPT = """
    import asyncio, dataclasses, multiprocessing, os, subprocess, sys
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

    import gymnasium, joblib, psutil, stepwell
    from tests.support.system import LINUX, WINDOWS

    print("the script runs", flush=True)
    SCALE, SLEEP = None, [sys.executable, "-S", "-c", "import time; time.sleep(1000)"]

    @dataclasses.dataclass
    class Reward:
        value: int
        pid: int

    def prepare(scale):
        global SCALE
        SCALE = scale

    def scaled(agent):
        return agent * SCALE

    def reward(agent):
        return Reward(scaled(agent), os.getpid())

    async def gathered(agents):
        return await asyncio.gather(*(asyncio.to_thread(reward, agent) for agent in agents))

    class Env(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            agents, ways = [1, 2], {}
            # Only the Linux path can find a child that has left its worker's session.
            self.kept = [subprocess.Popen(SLEEP, start_new_session=LINUX)]
            for method in ["spawn"] if WINDOWS else ["fork", "spawn"]:
                self.kept.append(multiprocessing.get_context(method).Pool(1, prepare, [10]))
                ways[method] = self.kept[-1].map(reward, agents)
            self.kept.append(ProcessPoolExecutor(1, initializer=prepare, initargs=[10]))
            ways["executor"] = list(self.kept[-1].map(reward, agents))
            prepare(10)
            ways["joblib"] = joblib.Parallel(2)(map(joblib.delayed(reward), agents))
            ways["parallel_map"] = stepwell.parallel_map(reward, agents, workers=1)
            ways["threads"] = list(ThreadPoolExecutor(2).map(reward, agents))
            ways["asyncio"] = asyncio.run(gathered(agents))
            for name, rewards in ways.items():
                assert all(type(each) is Reward for each in rewards), name
                where = "here" if rewards[0].pid == os.getpid() else "elsewhere"
                print(name, [each.value for each in rewards], where)
            return 0, 0, False, False, {}

    with stepwell.Pool(Env, 1) as pool:
        pool.reset()
        pool.step([0])
        family = psutil.Process().children(recursive=True)
    print(*(process.pid for process in family))
"""


def test_every_way_works_with_functions_of_the_script_and_ends_with_the_pool(tmp_path):
    result = run_script(tmp_path, SCRIPT)
    assert result.returncode == 0, result.stderr
    *lines, family = result.stdout.splitlines()
    assert lines == [
        "the script runs",
        *["fork [10, 20] elsewhere"] * (not WINDOWS),
        "spawn [10, 20] elsewhere",
        "executor [10, 20] elsewhere",
        "joblib [10, 20] elsewhere",
        "parallel_map [10, 20] elsewhere",
        "threads [10, 20] here",
        "asyncio [10, 20] here",
    ]
    assert len(family.split()) >= (6 if WINDOWS else 8)
    assert_ended(map(int, family.split()), seconds=30)
