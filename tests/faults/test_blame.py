"""Which envs an error blames, and that a worker's death is never the caller's."""

import pickle
from functools import partial

import pytest

import stepwell
from tests.support.envs import Counter, Scripted, kill_own_process, throw
from tests.support.marks import windows_lacks
from tests.support.processes import run_script


def test_the_culprits_are_the_envs_whose_own_call_failed():
    envs = [Counter, partial(Scripted, throw), partial(Scripted, kill_own_process, nth=2), Counter]
    with stepwell.Pool(envs, workers=1) as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvError) as raised:
            pool.step([0] * 4)
        pool.reset()
        with pytest.raises(stepwell.WorkerDied) as died:
            pool.view([3, 2, 0]).step([0] * 3)
    assert (raised.value.ids, raised.value.culprits) == ([1], [1])
    assert (died.value.ids, died.value.culprits) == ([0, 1, 2], [1])
    assert pickle.loads(pickle.dumps(died.value)).culprits == [1]


@windows_lacks("SIGPIPE")
def test_a_program_that_does_not_ignore_sigpipe_outlives_a_worker(tmp_path):
    source = """
        import signal, psutil, stepwell
        from tests.support.envs import Counter, pid
        from tests.support.processes import assert_ended

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        with stepwell.Pool(Counter, 1) as pool:
            pool.reset()
            worker = psutil.Process(pool.call(pid)[0])
            assert worker in psutil.Process().children(recursive=True)
            worker.kill()
            assert_ended([worker], 60)
            try:
                pool.reset(options={"bulk": bytes(1_000_000)})
            except stepwell.WorkerDied:
                print(pool.reset().obs)
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stdout) == (0, "[0]\n"), result.stderr
