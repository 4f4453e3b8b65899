"""What each actor asks the cluster for, and on which node."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stepwell._errors import StallWarning, UsageError, warn
from stepwell._system.ray_starvation import spell_resources

_RESOURCE_OPTIONS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_PLACING_OPTIONS = {"scheduling_strategy", "label_selector", "accelerator_type", "placement_group"}
_REFUSED_OPTIONS = {
    "max_restarts": "the pool replaces lost actors itself; see on_error='restart'",
    "max_task_retries": "the pool replaces lost actors itself; see on_error='restart'",
    "max_concurrency": "the pool chooses its actors' threads",
    "max_pending_calls": "the pool chooses how many calls are under way",
    "lifetime": "actors end with their pool",
    "name": "a pool's actors would all have that name",
}


def live_nodes() -> dict[str, dict[str, float]]:
    """Return the total resources of each living node."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


class Placement:
    def __init__(self, options: Mapping[str, Any], workers: int) -> None:
        for name, reason in _REFUSED_OPTIONS.items():
            if name in options:
                raise UsageError(f"ray_options cannot have {name!r}: {reason}.")
        # An actor keeps a CPU that it has reserved, and so starves the tasks of its own envs.
        self._options, self._workers = {"num_cpus": 0, **options}, workers
        asked = {kind: options.get(name) for name, kind in _RESOURCE_OPTIONS.items()}
        asked |= options.get("resources") or {}
        self._needs = {kind: amount for kind, amount in asked.items() if amount}
        self._nodes: dict[int, str] = {}  # By worker.

    def options_for(self, worker: int) -> dict[str, Any]:
        if _PLACING_OPTIONS & self._options.keys():
            return self._options
        if self._needs:
            return {**self._options, "scheduling_strategy": "SPREAD"}
        # Ray takes seconds to notice that a node is dead, so a successor goes to another.
        suspect = self._nodes.pop(worker, None)
        cpus = {node: total.get("CPU", 0) for node, total in live_nodes().items()}
        hosted = Counter(self._nodes.values())

        def rank(node: str) -> tuple[bool, bool, float]:
            # A head node with no CPUs is meant to run nothing.
            load = (hosted[node] + 0.5) / (cpus[node] or 1)
            return not cpus[node], node == suspect, load

        self._nodes[worker] = node = min(cpus, key=rank)
        # Ray places an actor without resources at random, unless its node is a hard condition.
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        return {**self._options, "scheduling_strategy": strategy}

    def check_possible(self) -> None:
        """Refuse what would wait for ever, and explain a wait for nodes that may yet come."""
        if not self._needs:
            return
        nodes = list(live_nodes().values())
        room = sum(self._room_on(node) for node in nodes)
        if room >= self._workers:
            return
        have = "; ".join(
            spell_resources({kind: node.get(kind, 0) for kind in self._needs}) for node in nodes
        )
        who = f"{self._workers} workers that each ask for {spell_resources(self._needs)}"
        facts = f"the cluster has room for {room}. Its nodes have {have}."
        advice = "fewer workers, or ask for less in ray_options."
        if _is_our_own_cluster():
            raise UsageError(f"{who} can never run: {facts} Use {advice}")
        warn(f"{who} wait for more nodes: {facts} With no autoscaler, use {advice}", StallWarning)

    def _room_on(self, node: Mapping[str, float]) -> int:
        shares = (node.get(kind, 0) / amount for kind, amount in self._needs.items())
        return int(min(shares) + 1e-6)


def _is_our_own_cluster() -> bool:
    """Return whether `ray.init()` started the cluster, which then cannot have an autoscaler."""
    return bool(getattr(ray._private.worker.global_worker.node, "head", False))  # noqa: SLF001
