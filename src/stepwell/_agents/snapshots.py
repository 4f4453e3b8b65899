"""Snapshots of worlds: an ordinary snapshot of the env, with one more part for the seats."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from stepwell._agents.barrier import Lineup
from stepwell._agents.hub import Hub
from stepwell._errors import UsageError
from stepwell._pool.faults import compose_error
from stepwell._pool.rows import Ids
from stepwell._pool.snapshots import Snapshots
from stepwell._seeding import Seed
from stepwell._state.snapshot import BYTES, PYTHON, Snapshot, check_python
from stepwell._transport.messages import Op
from stepwell._values.pickling import dump_by_value, holds_code
from stepwell._values.records import decode_info, encode_info
from stepwell._values.stored_names import from_stored, to_stored

_SEATS, _SEATS_PYTHON = "seats", "seats.python"  # The names of these parts are stored.


def take_snapshots(hub: Hub, ids: Ids | None) -> list[bytes]:
    worlds = hub.worlds.scope.select(ids).ids.tolist()
    with _at_rest(hub, worlds):
        pending = hub.driver.queries.snapshot(hub.worlds.scope, hub.worlds.scope.select(worlds))
        hub.driver.queries.wait(hub.worlds.scope, pending.call, pending.rows)
        with hub.critical:
            pickles = [dump_by_value(_save(hub, world)) for world in worlds]
    return [_with_seats(*each) for each in zip(pending.result(), pickles, strict=True)]


def restore_snapshots(hub: Hub, snapshots: Snapshots, ids: Ids | None, seed: Seed) -> None:
    scope = hub.worlds.scope
    worlds = scope.select(ids).ids.tolist()
    arguments = hub.worlds.restore_arguments(snapshots, worlds, seed)
    blobs: Sequence[Any] = [snapshots] * len(worlds) if isinstance(snapshots, BYTES) else snapshots
    states = list(map(_seats_in, blobs))
    with _at_rest(hub, worlds):
        with hub.critical:
            hub.driver.submit(scope, worlds, Op.RESTORE, None, None, *arguments, scope.owner, True)
            for world, state in zip(worlds, states, strict=True):
                _drop_requests(hub, world)
                hub.restoring[world] = partial(_load, hub, world, state)
            earlier = dict(hub.faults)
        _wait_for_rest(hub, worlds)
        failed = {w: hub.faults[w] for w in worlds if hub.faults.get(w) is not earlier.get(w)}
    if failed:
        advice = "The pool still works. Restore {ids} again, or have the seats reset."
        raise compose_error(failed, scope.ids_of, scope.name, advice)


@contextmanager
def _at_rest(hub: Hub, worlds: list[int]) -> Iterator[None]:
    """Let these worlds finish what they have begun. They begin nothing until the block is left."""
    is_paused = False
    try:
        with hub.critical:
            hub.paused.update(worlds)
            is_paused = True
        _wait_for_rest(hub, worlds)
        yield
    finally:
        with hub.critical, suppress(UsageError):  # The pool may have been closed meanwhile.
            if is_paused:
                hub.paused.subtract(worlds)
                hub.paused = +hub.paused
                hub.check_open()
                hub.advance(worlds)
    hub.flush()


def _wait_for_rest(hub: Hub, worlds: list[int]) -> None:
    def are_at_rest() -> bool:
        with hub.critical.lock:
            return not any(hub.barriers[world].running for world in worlds)

    while not are_at_rest():
        hub.wait(are_at_rest)


def _drop_requests(hub: Hub, world: int) -> None:
    """Replace a world's requests with a restore, whose replies go to the seats and to no view."""
    ends = [hub.seating.ends] * len(hub.roles)
    for role, seat in hub.seats.items():
        hub.drop_requests(role, world)
        hub.give(seat, world, hub.seating.agents[role])
        seat.reset_early.pop(world, None)
        ends[role] = seat.ends
    hub.barriers[world].begin_restore(ends)


def _save(hub: Hub, world: int) -> dict[str, Any]:
    barrier, rows_of = hub.barriers[world], hub.rows_of
    actions = {s: rows_of[s].given_action(rows_of[s].row(world, s)) for s in barrier.given()}
    return _with_infos(barrier.save(), decode_info) | {"actions": actions}


def _load(hub: Hub, world: int, state: dict[str, Any], lineup: Lineup) -> None:
    for slot, leaves in state["actions"].items():
        hub.rows_of[slot].put_given_action(hub.rows_of[slot].row(world, slot), leaves)
    hub.barriers[world].load(state, lineup)


def _with_infos(state: dict[str, Any], convert: Any) -> dict[str, Any]:
    """Convert the infos of the held rows, whose encoding is not one for storing."""
    return state | {
        key: {
            agent: [(reply, (columns, convert(info))) for reply, (columns, info) in rows]
            for agent, rows in state[key].items()
        }
        for key in ("beginning", "held")
    }


def _with_seats(blob: bytes, pickled: bytes) -> bytes:
    snapshot = Snapshot.from_bytes(blob)
    parts = {_SEATS: to_stored(pickled), _SEATS_PYTHON: PYTHON if holds_code(pickled) else None}
    return snapshot._replace(parts={**snapshot.parts, **parts}).to_bytes()


def _seats_in(blob: bytes) -> dict[str, Any]:
    parts = Snapshot.from_bytes(blob).parts
    if _SEATS not in parts:
        raise UsageError(
            "this snapshot is of a world alone, without its seats. "
            "Restore one that MultiAgentPool.snapshot() returned."
        )
    check_python(parts[_SEATS_PYTHON])
    return _with_infos(pickle.loads(from_stored(parts[_SEATS])), encode_info)
