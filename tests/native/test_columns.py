"""The C copies rows as the general path does, and fails where that fails."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell._values.columns import general_put, general_take

native = pytest.importorskip("stepwell._values._columns")
DTYPES = st.sampled_from(["?", "u1", "i8", ">i8", "f4", "f8", "O"])
ROW_SHAPES = st.sampled_from([(), (0,), (1,), (3,), (2, 2)])
POSITIONS = st.builds(
    np.array, st.lists(st.integers(-1, 4), max_size=4), st.sampled_from(["i8", "i8", "i4"])
)


def numbered(shape, dtype, stride=1, start=0):
    array = np.arange(start, start + stride * np.prod(shape)).astype(dtype)
    return array[::stride].reshape(shape)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (IndexError, ValueError) as error:
        return type(error)


@given(DTYPES, ROW_SHAPES, st.integers(1, 2), POSITIONS)
def test_both_take_the_same_rows(dtype, shape, stride, positions):
    column = numbered((4, *shape), dtype, stride)
    if not column.size:  # NumPy 2.0's two ways to index disagree on a missing row of no size.
        positions %= 4
    ours, general = (outcome(take, [column], positions) for take in (native.take, general_take))
    if isinstance(general, type):
        assert ours is general
    else:
        np.testing.assert_array_equal(ours[0], general[0], strict=True)
        assert not np.shares_memory(ours[0], column)


@given(st.data(), DTYPES, ROW_SHAPES, st.integers(1, 2), st.booleans())
def test_both_put_the_same_rows(data, dtype, shape, stride, is_usual):
    rows = data.draw(POSITIONS)
    if shape == (0,):  # NumPy 2.0 only warns of a missing row of no size.
        rows %= 3
    index = data.draw(st.integers(-1, 4) | st.just((rows, rows[::-1] % 3)) | st.just((rows, rows)))
    count = 3 if isinstance(index, int) else len(rows)
    own_dtype, own_shape = (dtype, shape) if is_usual else data.draw(st.tuples(DTYPES, ROW_SHAPES))
    column = numbered((count, *own_shape), own_dtype, stride, start=100)
    ours, general = (numbered((4, 3, *shape), dtype) for _ in range(2))
    assert outcome(native.put, [ours], index, [column]) is outcome(
        general_put, [general], index, [column]
    )
    np.testing.assert_array_equal(ours, general, strict=True)


def test_a_missing_column_and_a_read_only_array_are_refused():
    with pytest.raises(ValueError, match="a column for each"):
        native.put([np.zeros((1, 1))], 0, [])
    with pytest.raises(ValueError, match="read-only"):
        native.put([np.frombuffer(bytes(8)).reshape(1, 1)], 0, [np.ones(1)])
