"""A space as a flat list of leaves, worked out once so that a step only walks a list."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

try:  # The public one is two Python calls on top of this, and a step makes several.
    from numpy._core.multiarray import count_nonzero as _count_nonzero
except ImportError:
    _count_nonzero = np.count_nonzero
count_nonzero: Callable[[NDArray[Any]], int] = _count_nonzero

Array: TypeAlias = NDArray[Any]
Path: TypeAlias = tuple[str | int, ...]


class ObjectSpace(Space[Any]):
    """The space of an env that declares none. It holds any value that can be pickled.

    A batch has such values as a tuple, with one per row.
    """

    def __init__(self) -> None:
        super().__init__()

    @property
    def is_np_flattenable(self) -> bool:
        """False, since its values have no fixed size."""
        return False

    def contains(self, x: Any) -> bool:
        """Return True, whatever `x` is."""
        return True

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        """Raise `NotImplementedError`. An env with such actions needs a policy of your own."""
        raise NotImplementedError("an ObjectSpace has no known values to sample from")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectSpace)

    def __hash__(self) -> int:
        return hash(ObjectSpace)

    def __repr__(self) -> str:
        return "ObjectSpace()"


@dataclass(frozen=True)
class Leaf:
    """One array of a space. A leaf with no fixed size has the object dtype, and is pickled."""

    path: Path
    space: Space[Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def pickled(self) -> bool:
        return self.dtype.kind == "O"

    def label(self, root: str) -> str:
        return _label(root, self.path)


def _label(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


@singledispatch
def _leaves(space: Space[Any], path: Path) -> list[Leaf]:
    return [Leaf(path, space, (), np.dtype(object))]


@_leaves.register(spaces.Box)
@_leaves.register(spaces.Discrete)
@_leaves.register(spaces.MultiDiscrete)
@_leaves.register(spaces.MultiBinary)
def _(space: Space[Any], path: Path) -> list[Leaf]:
    # By name, to get NumPy's own instance of an unpickled dtype, which `is` can test for.
    return [Leaf(path, space, tuple(space.shape or ()), np.dtype(np.dtype(space.dtype).name))]


@_leaves.register(spaces.Dict)
def _(space: spaces.Dict, path: Path) -> list[Leaf]:
    return [leaf for key, child in space.items() for leaf in _leaves(child, (*path, key))]


@_leaves.register(spaces.Tuple)
def _(space: Any, path: Path) -> list[Leaf]:
    return [leaf for key, child in enumerate(space) for leaf in _leaves(child, (*path, key))]


def _tree(space: Space[Any]) -> Any:
    """The nesting of a space in plain dicts and tuples, with None for each leaf."""
    if isinstance(space, spaces.Dict):
        return {key: _tree(child) for key, child in space.items()}
    return tuple(map(_tree, space)) if isinstance(space, spaces.Tuple) else None


class Layout:
    """Takes the values of one space apart into leaves, and puts them together again.

    A "column" is a leaf for many envs: an array with one row per env.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves = _leaves(space, ())
        self.nested = isinstance(space, spaces.Dict | spaces.Tuple)
        self.has_pickled = any(leaf.pickled for leaf in self.leaves)
        self.is_one_array = not self.nested and not self.has_pickled
        self.tree = _tree(space)
        self._is_one_number = isinstance(space, spaces.Discrete)

    def matches(self, other: "Layout") -> bool:
        """Whether values of the two spaces can share a batch."""
        return [(leaf.path, leaf.shape, leaf.dtype) for leaf in self.leaves] == [
            (leaf.path, leaf.shape, leaf.dtype) for leaf in other.leaves
        ]

    def split(self, value: Any, root: str) -> list[Any]:
        """The leaves of a value or of a batch. Raises ValueError, calling the value `root`."""
        return list(_split(self.tree, value, root, ())) if self.nested else [value]

    def split_batch(self, actions: Any) -> list[Any]:
        """The columns of a batch of actions, which may also be a list of single ones."""
        row_type = Mapping if isinstance(self.space, spaces.Dict) else tuple
        if self.nested and isinstance(actions, list):
            if all(isinstance(action, row_type) for action in actions):
                rows = [self.split(action, "each action") for action in actions]
                return [[row[index] for row in rows] for index in range(len(self.leaves))]
        return self.split(actions, "actions")

    def join(self, leaves: Sequence[Any]) -> Any:
        """The inverse of `split`."""
        return _join(self.tree, iter(leaves))

    def batch(self, columns: Sequence[Array]) -> Any:
        """Join columns as Gymnasium batches values: pickled leaves become tuples."""
        if self.is_one_array:
            return columns[0]
        if self.has_pickled:
            return self.join([tuple(c) if c.dtype.kind == "O" else c for c in columns])
        return self.join(columns)

    def row(self, columns: Sequence[Array], row: int) -> Any:
        """One row of columns, as a value that the space contains."""
        # Indexing a Box of shape () by row alone gives a scalar, which its space does not contain.
        return self.join(
            [
                column[row, ...] if isinstance(leaf.space, spaces.Box) else column[row]
                for leaf, column in zip(self.leaves, columns, strict=True)
            ]
        )

    def copy_of_row(self, columns: Sequence[Array], row: int) -> Any:
        """Do as `row` does, with a result that keeps no column alive."""
        if self.is_one_array:
            return columns[0][row] if self._is_one_number else columns[0][row, ...].copy()
        return self.row([column[row : row + 1].copy() for column in columns], 0)

    def rows(self, columns: Sequence[Array], count: int) -> Iterable[Any]:
        """Iterate over the single values in `count` rows of columns."""
        if not self.nested:
            return columns[0]
        return map(self.join, zip(*columns, strict=True) if columns else [()] * count)


def _split(tree: Any, value: Any, root: str, path: Path) -> Iterator[Any]:
    if type(tree) is dict:
        # Tensor dictionaries and the like are no Mappings, so ask for what is needed.
        keys = list(value.keys()) if hasattr(value, "keys") else None
        if keys is None or tree.keys() - keys:
            found = f"a {type(value).__name__}" if keys is None else f"the keys {keys}"
            raise ValueError(
                f"{_label(root, path)} must be a dict with the keys {list(tree)}, but got {found}"
            )
    elif isinstance(value, Mapping) or not hasattr(value, "__len__") or len(value) != len(tree):
        raise ValueError(
            f"{_label(root, path)} must be a tuple of {len(tree)} parts, but got {value!r:.80}"
        )
    for key, child in tree.items() if type(tree) is dict else enumerate(tree):
        if child is None:
            yield value[key]
        else:
            yield from _split(child, value[key], root, (*path, key))


def _join(tree: Any, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    if type(tree) is dict:
        return {key: _join(child, leaves) for key, child in tree.items()}
    return tuple([_join(child, leaves) for child in tree])


def has_rows(values: Any, count: int) -> bool:
    """Whether `values` is a list, or the like, of `count` entries."""
    if isinstance(values, str | bytes | Mapping):
        return False
    try:
        return len(values) == count
    except TypeError:
        return False


def object_column(values: Sequence[Any]) -> Array:
    """A column of arbitrary values. `np.array` would look inside them."""
    return np.fromiter(values, dtype=object, count=len(values))


def conform_observation(leaf: Leaf, value: Any, name: str = "obs") -> Array:
    """Return `value` as an array that `leaf` holds with nothing broadcast, rounded or wrapped."""
    if type(value) is np.ndarray and value.dtype is leaf.dtype and value.shape == leaf.shape:
        return value
    array = np.asarray(value)
    if array.shape != leaf.shape:
        raise ValueError(
            f"{leaf.label(name)} has shape {array.shape}, but its space declares {leaf.shape}"
        )
    if array.dtype == leaf.dtype or (leaf.dtype.kind == "f" and array.dtype.kind in "biuf"):
        return array
    if array.dtype.kind not in "biu":
        raise ValueError(
            f"{leaf.label(name)} has dtype {array.dtype}, but its space declares {leaf.dtype}"
        )
    cast = array.astype(leaf.dtype)
    if count_nonzero(cast != array):
        raise ValueError(
            f"{leaf.label(name)} has {array.dtype} values from {array.min()} to {array.max()}, "
            f"which do not fit the {leaf.dtype} that its space declares"
        )
    return cast


def to_array(value: Any) -> Array:
    """Convert as `np.asarray` does, and also tensors with a gradient or a dtype of their own."""
    if hasattr(value, "detach"):
        value = value.detach()
        if str(getattr(value, "dtype", "")).startswith(("torch.bfloat", "torch.float8")):
            value = value.float()
    elif type(value) in (list, tuple) and value and hasattr(value[0], "detach"):
        value = [to_array(each) for each in value]
    return np.asarray(value)


def conform_flag(flag: Any, name: str) -> bool:
    """Return one bool, or raise. Python would take `[False, False]`, `"no"` and NaN for true."""
    if type(flag) is bool:
        return flag
    if flag is None or (isinstance(flag, dict | list | tuple) and not flag):
        return False
    with suppress(ValueError):  # A ragged list.
        array = to_array(flag)
        if array.size == 1 and array.dtype.kind in "biuf" and not np.isnan(array).any():
            return bool(array.item())
    raise TypeError(f"{name} must be one bool, not {flag!r:.80}")


def conform_reward(reward: Any, shape: tuple[int, ...] = ()) -> Any:
    """Return a reward that comes in an array, a tensor or a list as a float, or in `shape`."""
    array = to_array(reward)
    is_numeric = array.dtype.kind in "biuf"
    if is_numeric and array.size == math.prod(shape):
        return array.reshape(shape) if shape else float(array.item())
    wanted = f"{shape[0]} numbers, as reward_shape says" if shape else "one number"
    advice = ""
    if is_numeric and array.size and np.squeeze(array).ndim <= 1:
        fitting = () if array.size == 1 else (array.size,)
        advice = f". For rewards like this one, give the pool reward_shape={fitting}"
    raise TypeError(f"the reward must be {wanted}, not {reward!r:.80}{advice}") from None
