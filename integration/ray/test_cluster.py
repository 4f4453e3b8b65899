"""What is particular to a cluster: where actors run, what they ask for, and lost nodes."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import ray

import stepwell
from stepwell._backends.ray.actor import THREADS
from stepwell._transport.status import Doing
from tests.episodes.tasks import Errand
from tests.support import inside
from tests.support.envs import Counter, Gate, Scripted, pid, start_children
from tests.support.processes import assert_ended, run_script, started_script, wait_until


def actors():
    alive = ray._private.state.actors(actor_state_name="ALIVE").values()
    return [actor for actor in alive if actor["ActorClassName"] == "StepwellWorker"]


actor_pid = lambda env: psutil.Process().parents()[2].pid  # noqa: E731  (It travels by value.)


def nodes_of(pool):
    """The node of each env."""
    nodes = {actor["Pid"]: actor["Address"]["NodeID"] for actor in actors()}
    return [nodes[parent] for parent in pool.call(actor_pid)]


def test_the_cluster_is_on_loopback():
    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}


def test_by_default_one_actor_per_cpu_is_spread_and_reserves_nothing():
    wait_until(lambda: ray.available_resources().get("CPU") == 4)
    with stepwell.Pool(Counter, 8, backend="ray") as pool:
        nodes = nodes_of(pool)
        assert len(actors()) == 4
        assert [nodes.count(node) for node in set(nodes)] == [4, 4]
        assert ray.available_resources()["CPU"] == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpus": 1}, "does not accept.*cpus"),
        ({"max_restarts": 1}, "on_error='restart'"),
        ({"max_concurrency": 1}, "threads"),
        ([], "must be a dict"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(stepwell.UsageError, match=message):
        stepwell.Pool(Counter, 3, backend="ray", ray_options=options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_gpus": 1}, "3 workers that each ask for 1 GPU.*room for 0.*0 GPU; 0 GPU"),
        ({"num_cpus": 1.5}, "1.5 CPU wait for more nodes.*room for 2.*2 CPU; 2 CPU"),
    ],
)
def test_a_pool_says_at_once_what_the_cluster_lacks(options, message):
    with warnings.catch_warnings():
        warnings.simplefilter("error", stepwell.StallWarning)
        with pytest.raises(stepwell.StallWarning, match=message):
            stepwell.Pool(Counter, 3, backend="ray", ray_options=options)


def test_a_pool_waits_for_a_node_that_has_what_it_asks_for(cluster):
    """An autoscaler would add that node."""
    added = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always")

            def on_warning(message, *rest):
                if "1 licence wait for more nodes" in str(message):
                    added.append(cluster.add_node(num_cpus=0, resources={"licence": 1}))

            warnings.showwarning = on_warning
            options = {"ray_options": {"resources": {"licence": 1}}, "stall_after": None}
            with stepwell.Pool(Counter, 1, backend="ray", **options) as pool:
                assert nodes_of(pool) == [added[0].node_id]
    finally:
        for node in added:
            cluster.remove_node(node)
        wait_until(lambda: "licence" not in ray.cluster_resources(), 120)


def test_a_cluster_of_its_own_cannot_grow_so_what_it_lacks_is_refused(tmp_path):
    source = """
        import ray, stepwell
        ray.init("local", num_cpus=1, include_dashboard=False)
        stepwell.Pool("CartPole-v1", 1, backend="ray", ray_options={"resources": {"licence": 1}})
    """
    assert "1 licence can never run" in run_script(tmp_path, source, timeout=200).stderr


def test_without_a_cluster_it_says_how_to_connect_and_starts_none(tmp_path):
    source = """
        import psutil, stepwell
        try:
            stepwell.Pool("CartPole-v1", 2, backend="ray")
        except stepwell.UsageError as error:
            print(error, psutil.Process().children())
    """
    output = run_script(tmp_path, source).stdout
    assert "ray.init(address='auto')" in output
    assert output.endswith("[]\n")


def test_workers_join_the_cluster_and_their_tasks_import_what_lies_by_the_script(tmp_path, cluster):
    (tmp_path / "beside.py").write_text(
        "import ray\ndef address():\n    return ray.get_runtime_context().gcs_address\n"
    )
    source = """
        import os, sys, ray, stepwell, beside

        os.chdir("/")
        ray.init(sys.argv[1])
        for backend in ("process", "ray"):
            with stepwell.Pool("CartPole-v1", 1, backend=backend) as pool:
                task = lambda: __import__("beside").address()
                print("at", *pool.call(lambda env: ray.get(ray.remote(task).remote())))
    """
    result = run_script(tmp_path, source, cluster.address, timeout=110)
    assert result.stdout.count(f"at {cluster.address}\n") == 2, result.stderr


def test_a_stall_inside_ray_get_names_the_need_and_its_holder():
    @ray.remote(num_cpus=2)
    class Hoarder:
        pass

    hoarder, seen = Hoarder.remote(), []
    ray.get(hoarder.__ray_ready__.remote())

    def on_warning(message, *rest):
        if "cannot be scheduled" in str(message) and "ray/_private/worker.py" in str(message):
            seen.append(str(message))
            ray.kill(hoarder)

    env = partial(Scripted, lambda env: ray.get(ray.remote(lambda: None).remote()))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = on_warning
        options = {"backend": "ray", "ray_options": {"num_cpus": 2}, "stall_after": 0.5}
        with stepwell.Pool(env, 1, **options) as pool:
            pool.reset()
            assert pool.step([0]).obs.tolist() == [1]
    assert "1 that each need 1 CPU" in seen[0]
    assert "Of the cluster's 4 CPU, 0 are free" in seen[0]
    assert "Hoarder with 2 CPU" in seen[0]
    assert "1 x actor StepwellWorker with 2 CPU" in seen[0]


def test_a_killed_actor_is_a_dead_worker_and_leaves_nothing():
    with stepwell.Pool(Counter, 1, backend="ray") as pool:
        pool.reset()
        family = [*pool.call(pid), *pool.call(start_children)[0]]
        ray.kill(inside.links(pool)[0]._calls.actor)
        assert_ended(family, seconds=30)
        with pytest.raises(stepwell.WorkerDied, match="was lost with its Ray actor"):
            pool.step([0])
        assert pool.reset().obs.tolist() == [0]


@pytest.mark.filterwarnings("ignore:worker 0 was lost")
def test_an_actor_lost_during_a_step_costs_a_sampling_policy_no_episode(tmp_path):
    def kill_during_the_step(link, pids):
        try:
            wait_until(lambda: link.status.read().doing is Doing.STEPPING)
            ray.kill(link._calls.actor)
            assert_ended(pids, seconds=30)
        finally:
            (tmp_path / "go").touch()

    def policy(batch):
        return np.random.randint(2, size=len(batch))

    pool = stepwell.Pool(Errand, 1, backend="ray", on_error="restart")
    with pool, ThreadPoolExecutor(1) as thread:
        killed = thread.submit(kill_during_the_step, inside.links(pool)[0], pool.call(pid))
        tasks = [{"length": 3, "waits_for": tmp_path / "go"}]
        assert stepwell.evaluate(pool, policy, tasks=tasks, in_workers=True).lengths.tolist() == [3]
        killed.result()


@pytest.mark.timeout(400)
def test_the_envs_of_a_killed_node_move_to_a_live_one(cluster, tmp_path):
    """One of the node's actors is frozen first. Like a machine without power, it says nothing."""
    node, gate = cluster.add_node(num_cpus=4), Gate(tmp_path)
    try:
        on_the_node = ray.remote(label_selector={"ray.io/node-id": node.node_id})(lambda: None)
        ray.get(on_the_node.remote())  # The other nodes know of it now.
        with stepwell.Pool(
            partial(Scripted, id, nth=2), 4, backend="ray", stall_after=None
        ) as pool:
            killed, frozen = [row for row, at in enumerate(nodes_of(pool)) if at == node.node_id]
            actor = psutil.Process(*pool.call(actor_pid, ids=[frozen]))
            pool.reset()
            pool.step([0] * 4)
            pool.set_attr("script", [gate], [killed])
            actor.suspend()
            try:
                # Its other threads run on until the main one has taken the signal.
                wait_until(
                    lambda: all(
                        psutil.Process(t.id).status() == psutil.STATUS_STOPPED
                        for t in actor.threads()
                    )
                )
                pool.send([0] * 4)
                gate.wait_until_reached()
                cluster.remove_node(node, allow_graceful=False)
                lost, rows = [], []
                while len(lost) + len(rows) < 4:
                    try:
                        rows += pool.recv().obs.tolist()
                    except stepwell.WorkerDied as error:
                        lost += error.ids
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    actor.kill()
            assert (sorted(lost), rows) == ([killed, frozen], [2, 2])
            pool.reset(lost)
            assert pool.get_attr("t") == [0 if row in lost else 2 for row in range(4)]
            assert node.node_id not in nodes_of(pool)
    finally:
        if node in cluster.worker_nodes:
            cluster.remove_node(node, allow_graceful=False)
        wait_until(lambda: ray.cluster_resources()["CPU"] == 4, 120)


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "ray.shutdown(); pool.close()"])
def test_workers_end_with_the_program_or_its_connection(tmp_path, joined, ending):
    source = f"""
        import os, psutil, ray, stepwell

        ray.init(log_to_driver=False)
        pool = stepwell.Pool("CartPole-v1", 1, backend="ray")
        print(*pool.call(lambda env: os.getpid()), flush=True)
        {ending}
        print(ray.is_initialized())
    """
    with started_script(tmp_path, source, env=joined) as script:
        worker = int(script.stdout.readline())
        assert script.stdout.read() == ("" if "kill" in ending else "False\n")
        assert_ended([worker], seconds=30)


def test_a_pool_outlives_a_reconnection(tmp_path, joined):
    source = """
        import ray, stepwell

        ray.init(log_to_driver=False)
        with stepwell.Pool("CartPole-v1", 1, backend="ray") as pool:
            first = pool.reset(seed=0).obs.tolist()
            ray.shutdown()
            try:
                pool.step([0])
            except stepwell.WorkerDied as error:
                print(error)
            ray.init(log_to_driver=False)
            print(pool.reset(seed=0).obs.tolist() == first)
    """
    result = run_script(tmp_path, source, env=joined, timeout=200)
    assert "has left the cluster" in result.stdout, result.stderr
    assert result.stdout.endswith("True\n"), result.stderr


def test_a_pool_opens_no_port():
    def ports():
        connections = psutil.Process().net_connections()
        return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}

    before, seen = ports(), []
    watching = lambda *arguments: seen.append(ports())  # noqa: E731
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = watching  # A stall warning comes while the actor starts.
        with stepwell.Pool(Counter, 1, backend="ray", stall_after=0.01) as pool:
            pool.reset()
    assert seen
    assert all(each <= before for each in seen)


def test_values_of_any_size_arrive_whole_however_the_sizes_change():
    """They travel in one piece, in several, in more than a call has room for, and in the store."""
    sizes = [10, *[99_900, 100_100, 450_000] * 3, 3_150_000, 3_150_000, 10, 4_000_000, 250_000, 10]
    with stepwell.Pool(Counter, 1, backend="ray") as pool:
        for size in sizes:
            sent = np.random.default_rng(size).bytes(size)
            assert pool.call(lambda env, data: data[::-1], sent) == [sent[::-1]]


def test_more_requests_than_an_actor_has_threads_pass_a_step_that_waits(tmp_path):
    gate, count = Gate(tmp_path), 3 * THREADS
    with stepwell.Pool(partial(Scripted, id), count, workers=1, backend="ray") as pool:
        pool.reset()
        pool.set_attr("script", [gate], [1])
        pool.send([0, 0], [0, 1])
        gate.wait_until_reached()
        for env in range(2, count):
            pool.send([0], [env])
        assert pool.recv(1).ids.tolist() == [0]
        gate.open()
        assert pool.recv().obs.tolist() == [1] * (count - 1)
