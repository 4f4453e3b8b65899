"""A Ray cluster on loopback that calls no outside address, for the benchmarks and the tests."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).parents[1]


@contextmanager
def offline() -> Iterator[None]:
    """Keep this process and its children from Ray's calls home. Ray reads these on import."""
    if "ray" in sys.modules and sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported too early to be kept on loopback.")
    # Not under TMPDIR, which can be too long for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file the head asks the clouds' metadata services where it runs, even with
        # usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # On Linux too, this makes a node's address 127.0.0.1 without asking for a route.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # On a busy machine Ray's processes would get next to no time, and be given up.
            "RAY_worker_niceness": "0",
            "RAY_raylet_start_wait_time_s": "300",
            "RAY_worker_register_timeout_seconds": "300",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        }
        with mock.patch.dict(os.environ, variables):
            os.environ.pop("RAY_ADDRESS", None)
            yield


@contextmanager
def local_cluster(*cpus: int) -> Iterator[Any]:
    """Start one node per number of CPUs, and connect this process to them."""
    with offline():
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for count in cpus:
                cluster.add_node(num_cpus=count, include_dashboard=False)
            ray.init(address=cluster.address, logging_level="error")
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
