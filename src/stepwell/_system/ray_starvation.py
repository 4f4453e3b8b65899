"""Explains a wait for a Ray cluster: what is asked of it, and who holds that.

An env on any backend may wait for Ray. Importing this module does not import Ray.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stepwell._system.ray_connection import is_connected

NO_ACTOR_YET = "Its actor has not started."

_IN_RAY_GET = re.compile(r'ray/_private/worker\.py", line \d+,? in (get|wait)$', re.MULTILINE)
_OF_A_GROUP = re.compile(r"(.+?)_group_(?:\d+_)?([0-9a-f]+)")
_MOST_LINES = 8
_ADVICE = (
    "An actor keeps its resources while it waits, and so does a placement group. Give the actors "
    "num_cpus=0, add resources, or use stepwell.parallel_map, whose tasks need none."
)


def spell_resources(resources: Mapping[str, float]) -> str:
    spelled = (f"{amount:,.10g} {kind}" for kind, amount in sorted(resources.items()))
    return " and ".join(spelled) or "no resources"


def explain_stall(report: str) -> str:
    """Return what a stall warning should add, if any of these stacks waits for Ray."""
    if not (_IN_RAY_GET.search(report) or NO_ACTOR_YET in report) or not is_connected():
        return ""
    try:
        return explain_cluster()
    except Exception as error:  # Without its dashboard, Ray tells this through private calls only.
        return f"It waits for Ray, which does not say why ({error!r}). Try `ray status`."


def explain_cluster() -> str:
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    ray = sys.modules["ray"]
    state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)  # noqa: SLF001
    waiting: Counter[str] = Counter()
    kinds: set[str] = set()
    for entry in state.pending_resource_requests:
        needs, group = _ungrouped(entry.request.resources_bundle)
        waiting[spell_resources(needs) + _within(group)] += entry.count
        kinds |= needs.keys()
    if not waiting:
        return "It waits for Ray, where nothing lacks resources: the work is running or starting."
    lines = ["It waits for Ray, where these tasks or actors cannot be scheduled:"]
    lines += _listing(waiting, "{count} that each need {what}")
    total, free = ray.cluster_resources(), ray.available_resources()
    for kind in sorted(kinds):
        lines.append(
            f"Of the cluster's {total.get(kind, 0):g} {kind}, {free.get(kind, 0):g} are free."
        )
    if holders := Counter(_holders(ray, kinds)):
        lines += ["Held by:", *_listing(holders, "{count} x {what}"), _ADVICE]
    elif all(kind in total for kind in kinds):
        lines.append("No actor or placement group holds them, so running tasks hold the rest.")
    return "\n".join(lines)


def _holders(ray: Any, kinds: set[str]) -> Iterator[str]:
    from ray.core.generated.gcs_pb2 import ActorTableData

    accessor = ray._private.state.state._connect_and_get_accessor()  # noqa: SLF001
    for actor in map(ActorTableData.FromString, accessor.get_actor_table(None, "ALIVE")):
        held, group = _ungrouped(actor.required_resources)
        if held.keys() & kinds:
            yield f"actor {actor.class_name} with {spell_resources(held)}{_within(group)}"
    for group, table in ray.util.placement_group_table().items():
        reserved: Counter[str] = sum(map(Counter, table["bundles"].values()), Counter())
        if table["state"] == "CREATED" and reserved.keys() & kinds:
            yield f"placement group {group[:8]} with {spell_resources(reserved)}"


def _ungrouped(resources: Mapping[str, float]) -> tuple[dict[str, float], str | None]:
    """Return a resource's plain name. In a placement group a CPU is `CPU_group_<id>`."""
    plain, group = {}, None
    for name, amount in resources.items():
        if match := _OF_A_GROUP.fullmatch(name):
            name, group = match.groups()
        if amount and name != "bundle":
            plain[name] = amount
    return plain, group


def _within(group: str | None) -> str:
    return f" in placement group {group[:8]}" if group else ""


def _listing(counts: Counter[str], pattern: str) -> Iterable[str]:
    for what, count in counts.most_common(_MOST_LINES):
        yield "  " + pattern.format(count=count, what=what)
    if len(counts) > _MOST_LINES:
        yield f"  and {len(counts) - _MOST_LINES} more kinds"
