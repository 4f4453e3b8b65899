"""Packs each worker's part of a rollout for sending, and puts the parts side by side."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from stepwell._episodes.extras import as_ragged
from stepwell._episodes.rollouts.rollout import Rollout
from stepwell._errors import UsageError
from stepwell._values.copies import with_own_objects
from stepwell._values.infos import Info, Infos
from stepwell._values.spaces import Array, Layout


def pack(part: Rollout, layout: Layout, ids: Array) -> Rollout:
    """Put all infos end to end, and keep only those of `next_obs` that `obs` does not repeat."""
    infos: Any = Infos.end_to_end(cast(list[Infos], part.infos), ids)
    next_obs = [column[_has_no_next_row(part)] for column in layout.split(part.next_obs, "obs")]
    return dataclasses.replace(part, infos=infos, next_obs=next_obs)


def _has_no_next_row(part: Rollout) -> Array:
    mask: Array = part.terminated | part.truncated
    mask[-1] = True
    return mask


def _with_all_next_obs(part: Rollout, layout: Layout) -> Rollout:
    columns = with_own_objects([np.roll(each, -1, 0) for each in layout.split(part.obs, "obs")])
    for column, kept in zip(columns, part.next_obs, strict=True):
        column[_has_no_next_row(part)] = kept
    return dataclasses.replace(part, next_obs=layout.join(columns))


def join(packed: Sequence[Rollout], layout: Layout, ids: Sequence[Array]) -> Rollout:
    """Return one rollout of all envs, in id order. `ids` has the envs of each part."""
    parts = [_with_all_next_obs(part, layout) for part in packed]
    order: Any = np.concatenate(ids).argsort()
    steps, count = len(parts[0].valid), len(order)
    widths = [len(each) for each in ids]
    sources = np.repeat(range(len(parts)), widths)[order]
    places = np.concatenate([np.arange(width) for width in widths])[order]
    all_infos: list[Any] = [part.infos for part in parts]
    if np.array_equal(order, range(count)):
        order = slice(None)
    fields = {
        name: _join([getattr(part, name) for part in parts], order)
        for name in vars(parts[0])
        if name != "infos"
    }
    infos = [_StepInfos(all_infos, widths, sources, places, step) for step in range(steps)]
    return Rollout(**fields, infos=infos)


def _join(values: list[Any], order: Any) -> Any:
    first = values[0]
    if len({_outline(value) for value in values}) > 1:
        raise UsageError(
            "the policy returned other extras in one worker than in another. "
            "Return the same ones each time."
        )
    if isinstance(first, Mapping):
        return {key: _join([value[key] for value in values], order) for key in first}
    if isinstance(first, tuple):
        return tuple(_join(list(each), order) for each in zip(*values, strict=True))
    if first is None:
        return None
    if len({value.shape[2:] for value in values}) > 1:
        values = [as_ragged(value, 2) if value.ndim > 2 else value for value in values]
    return np.concatenate(values, 1)[:, order]


def _outline(value: Any) -> Any:
    if isinstance(value, Mapping):
        return frozenset(value)
    return len(value) if isinstance(value, tuple) else None


class _StepInfos(Sequence[Info]):
    """One step's infos. Env i's is in part `sources[i]`, in which it is env `places[i]`."""

    def __init__(
        self,
        parts: list[Sequence[Info]],
        widths: list[int],
        sources: Array,
        places: Array,
        step: int,
    ) -> None:
        self._parts, self._widths, self._step = parts, widths, step
        self._sources, self._places = sources, places

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, env: Any) -> Any:
        chosen = range(len(self))[env]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        part = self._sources.item(chosen)
        return self._parts[part][self._step * self._widths[part] + self._places.item(chosen)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
