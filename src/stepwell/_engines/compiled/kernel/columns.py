"""Named arrays with a row per env, and the two ways in which a kernel reaches one env's row.

Python gets a `Row`. Compiled code gets a `Table` of addresses, and is compiled for its `layout`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stepwell._errors import did_you_mean
from stepwell._values.spaces import Array

_ARRAY_ALIGNMENT = 16  # As `malloc` has it, so that C may keep any struct in an array of bytes.


def no_field(owner: str, name: str, known: Any) -> str:
    if owner.startswith(("state.data", "state.model")):
        return f"{owner} has no field {name!r}. It has MuJoCo's numeric fields of a fixed size."
    public = [each for each in known if not each.startswith("mj_")]
    advice = did_you_mean(name, public) or f"It has: {', '.join(public) or 'nothing'}."
    return f"{owner} has no field {name!r}. {advice}"


def holds_integers(field: str) -> str:
    return (
        f"{field} holds integers, and would drop a float's fraction. Declare it as a float, such "
        "as 0.0, or convert the value with int() or astype()."
    )


def shared(value: Any, count: int) -> Array:
    """A column that shows all envs one value, and cannot be written to."""
    return np.broadcast_to(value, (count, *np.shape(value)))


class Row:
    """One env's row of a `Group`, with its columns as attributes."""

    def __init__(self, group: "Group", row: int) -> None:
        vars(self).update(__group__=group, __row__=row)

    def __getattr__(self, name: str) -> Any:
        member = _member(self, name)
        return member[self.__row__]

    def __setattr__(self, name: str, value: Any) -> None:
        member = _member(self, name)
        is_integer = isinstance(member, np.ndarray) and member.dtype.kind in "iu"
        if is_integer and np.asarray(value).dtype.kind == "f":
            raise TypeError(holds_integers(f"{self.__group__.name}.{name}"))
        member[self.__row__] = value

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)!r}" for name in self.__group__.members)
        return f"{self.__group__.name}({', '.join(fields)})"


def _member(row: Row, name: str) -> Any:
    if name.startswith("__"):  # `copy` and `pickle` ask before there is a group.
        raise AttributeError(name)
    group = row.__group__
    if name not in group.members:
        raise AttributeError(no_field(group.name, name, group.members))
    return group.members[name]


class Group:
    """Columns and further groups, by name. `kind` gives its rows methods."""

    def __init__(self, name: str, members: Mapping[str, Any], kind: type[Row] = Row) -> None:
        self.name, self.members, self.kind = name, dict(members), kind

    def __getitem__(self, row: int) -> Any:
        return self.kind(self, row)


class Record(Group):
    """A group whose columns lie side by side, so that an env's values are one run of `bytes`."""

    # Whether compiled code reads env 0's row for all envs, which keeps it in the cache.
    is_shared = False

    def __init__(self, name: str, defaults: Mapping[str, Any], count: int) -> None:
        values = {key: np.array(value, order="C") for key, value in defaults.items()}
        offsets, size, widest = {}, 0, 1
        for key, value in values.items():
            alignment = _ARRAY_ALIGNMENT if value.ndim else value.itemsize
            offsets[key] = size = size + -size % alignment
            size, widest = size + value.nbytes, max(widest, alignment)
        size += -size % widest
        self.bytes = np.zeros((count, size), np.uint8)
        super().__init__(name, {})
        for key, value in values.items():
            part = self.bytes[:, offsets[key] : offsets[key] + value.nbytes]
            self.members[key] = column = part.view(value.dtype).reshape(count, *value.shape)
            column[:] = value
        self.initial = self.bytes[0].copy()


class Leaf(NamedTuple):
    """Where compiled code finds a column. None stands for a number that it reads from the table."""

    entry: int  # The place in the table of an address, a stride and then the shape.
    offset: int
    stride: int | None
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    writable: bool


class Layout(NamedTuple):
    name: str
    kind: str
    members: tuple[tuple[str, Any], ...]  # Each is a `Leaf` or a `Layout`.


class Table:
    """The addresses of all columns, for compiled code.

    With `fixed` the shapes are part of the layout, so most checks of an index compile to nothing.
    Without it, the same code serves columns of any size.
    """

    def __init__(self, root: Group, *, fixed: bool) -> None:
        self._root, self._fixed = root, fixed
        self._entries: list[int] = []
        self._shared: list[tuple[int, Record]] = []
        self.layout = self._lay_out(root)
        self._words = np.array(self._entries, np.int64)
        self.address = self._words.ctypes.data

    def unshare(self) -> None:
        """Let each env read its own row of the records that were shared."""
        for entry, record in self._shared:
            self._words[entry + 1] = record.bytes.strides[0]

    def _lay_out(self, group: Group) -> Layout:
        if isinstance(group, Record):
            members = self._lay_out_record(group)
        else:
            members = {name: self._lay_out_member(each) for name, each in group.members.items()}
        return Layout(group.name, group.kind.__name__, tuple(members.items()))

    def _lay_out_member(self, member: Any) -> Any:
        if isinstance(member, Group):
            return self._lay_out(member)
        entry, shape, writable = len(self._entries), member.shape[1:], member.flags.writeable
        # With one env, NumPy may report any stride.
        stride = member.strides[0] if len(member) > 1 else member[:1].nbytes * writable
        self._entries += [member.ctypes.data, stride, *shape]
        if self._fixed:
            return Leaf(entry, 0, stride, member.dtype, shape, writable)
        return Leaf(entry, 0, None, member.dtype, (None,) * len(shape), writable)

    def _lay_out_record(self, record: Record) -> dict[str, Any]:
        entry, start, size = len(self._entries), record.bytes.ctypes.data, record.bytes.shape[1]
        self._entries += [start, 0 if record.is_shared else size]
        if record.is_shared:
            self._shared.append((entry, record))
        stride, writable = (None, False) if record.is_shared else (size, True)
        return {
            name: Leaf(entry, offset, stride, column.dtype, column.shape[1:], writable)
            for name, column in record.members.items()
            for offset in [column.ctypes.data - start if column.size else 0]
        }
