"""Each env's MuJoCo state and model, as columns.

An `MjData` is large, and little of it lasts from one step to the next. So an env has only MuJoCo's
state vector and the fields that its kernel names. A call loads them into an `MjData` and back.
"""

import hashlib
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import DATA_FIELDS, MODEL_FIELDS, Batch

from stepwell._engines.compiled.kernel.columns import Group, shared
from stepwell._values.spaces import Array

INTEGRATION = int(mujoco.mjtState.mjSTATE_INTEGRATION)
# The other integers of a model are sizes, types and indices, which MuJoCo trusts.
_FREE_INTEGERS = ("opt.", "geom_contype", "geom_conaffinity", "geom_priority")
_MARK = 2.0**40  # No field of a new `MjData` holds a number as large.


def model_value(model: Any, field: str) -> Array | None:
    """A numeric field, such as "body_mass" or "opt.gravity", or None if there is no such."""
    try:
        value = None if field.startswith("_") else attrgetter(field)(model)
    except AttributeError:
        return None
    if isinstance(value, int) and field.startswith("opt."):
        return np.asarray(value, np.intc)
    return np.asarray(value) if isinstance(value, np.ndarray | int | float) else None


def can_vary(field: str, value: Array) -> bool:
    return field in MODEL_FIELDS and (value.dtype.kind in "fb" or field.startswith(_FREE_INTEGERS))


def digest_of(model: Any) -> str:
    """Return a digest of a model's content, whichever files it came from."""
    digest = hashlib.sha256()
    for field in (*dir(model), *(f"opt.{name}" for name in dir(model.opt))):
        is_about_files = "path" in field or field in ("nbuffer", "signature")
        if not is_about_files and (value := model_value(model, field)) is not None and value.any():
            digest.update(field.encode() + value.tobytes())
    return digest.hexdigest()[:16]


def has_hidden_state(model: Any) -> bool:
    """Whether a simulation is more than its state vector, as with sleep enabled."""
    try:
        Batch(model, 1, 1)
    except ValueError:
        return True
    return False


class Physics:
    """Holds the columns for a block. `named` are the attributes that the kernel's code names."""

    def __init__(self, model: Any, count: int, named: Collection[str]) -> None:
        self.model, self.count, self._named = model, count, named
        data = mujoco.MjData(model)
        self.states = np.zeros((count, mujoco.mj_stateSize(model, INTEGRATION)))
        mujoco.mj_getState(model, data, self.states[0], INTEGRATION)
        self.states[:] = self.states[0]
        # The other fields of the data that the kernel names. Each is kept from call to call.
        self.carried: dict[str, Array] = {}
        self.varied: dict[str, Array] = {}  # The model's fields of which each env has its own.
        self.in_state = self._find_state_fields()
        for field in sorted(DATA_FIELDS.intersection(named).difference(self.in_state)):
            value = getattr(data, field)
            value = np.asarray(value, np.intc if isinstance(value, int) else None)
            self.carried[field] = np.repeat(value[None], count, axis=0)

    def _find_state_fields(self) -> dict[str, Array]:
        """Views of `states`, by where `mj_setState` puts each number."""
        data, fields = mujoco.MjData(self.model), {}
        mujoco.mj_setState(self.model, data, _MARK + np.arange(self.states.shape[1]), INTEGRATION)
        for field in sorted(DATA_FIELDS):
            value = np.asarray(getattr(data, field))
            if value.dtype.kind == "f" and value.size:
                start = value.flat[0] - _MARK
                if 0 <= start < self.states.shape[1]:
                    part = self.states[:, int(start) : int(start) + value.size]
                    fields[field] = part.reshape(self.count, *value.shape)
        return fields

    def vary(self, field: str) -> Array:
        if field not in self.varied:
            value: Any = model_value(self.model, field)
            self.varied[field] = np.repeat(value[None], self.count, axis=0)
        return self.varied[field]

    def data_columns(self) -> dict[str, Array]:
        columns = self.in_state | self.carried
        return {field: columns[field] for field in sorted(columns) if field in self._named}

    def model_group(self, prefix: str = "") -> Group:
        members: dict[str, Any] = {} if prefix else {"opt": self.model_group("opt.")}
        for name in sorted(self._named):
            if (value := model_value(self.model, field := prefix + name)) is not None:
                is_own = can_vary(field, value)
                members[name] = self.vary(field) if is_own else shared(value, self.count)
        return Group(f"state.model.{prefix}".rstrip("."), members)

    def write_model(self, row: int, model: Any) -> None:
        """Make a copy of the shared model into this env's."""
        for field, column in self.varied.items():
            owner = model.opt if field.startswith("opt.") else model
            setattr(owner, field.removeprefix("opt."), _plain(column[row]))

    def write_data(self, row: int, data: Any) -> None:
        mujoco.mj_setState(self.model, data, self.states[row], INTEGRATION)
        for field, column in self.carried.items():
            if column.ndim > 1:
                getattr(data, field)[:] = column[row]

    def read_data(self, row: int, data: Any) -> None:
        mujoco.mj_getState(self.model, data, self.states[row], INTEGRATION)
        for field, column in self.carried.items():
            column[row] = getattr(data, field)

    def save(self, row: int) -> dict[str, Any]:
        return {
            "state": self.states[row],
            **{field: column[row] for field, column in self.carried.items()},
            **{
                f"model.{field}": column[row]
                for field, column in self.varied.items()
                if (column[row] != model_value(self.model, field)).any()
            },
        }

    def load_model(self, row: int, saved: Mapping[str, Any]) -> None:
        for field, column in self.varied.items():
            column[row] = saved.get(f"model.{field}", model_value(self.model, field))

    def load(self, row: int, saved: Mapping[str, Any]) -> None:
        self.load_model(row, saved)
        self.states[row] = saved["state"]
        for field, column in self.carried.items():
            column[row] = saved.get(field, 0)


def _plain(value: Any) -> Any:
    return value if value.ndim else value.item()
