"""Checks what a Python env returned, and writes it to the board.

These run once per env and step, where every call and attribute look-up shows. So they are
closures, and the commonest case is written out.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepwell._engines.base import RowWriter
from stepwell._engines.roster import Member
from stepwell._transport.board import SLOT_BYTES, BlobColumn, Frame, cells
from stepwell._transport.pickling import dump_result, encode_info, record_format
from stepwell._transport.spaces import conform_observation, conform_reward

_NUMBERS = frozenset({float, int, np.float64, np.float32})


class Unreadable:
    """In place of an action that could not be unpickled: its env fails, and no other."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def stepper(
    writer: RowWriter, members: Mapping[int, Member], *, autoreset: bool
) -> Callable[[int, Any], bool]:
    """The function that steps a row's env, writes the result, and returns whether to reset it."""
    board, record = writer.board, step_recorder(writer)

    def step(row: int, action: Any) -> bool:
        if type(action) is Unreadable:
            raise action.error
        return record(row, members[row].step(action), autoreset)

    if not board.observation_layout.is_one_array or board.action_layout.has_pickled:
        return step
    (column,), ndarray = board.now.arrays, np.ndarray
    shape, dtype = column.shape[1:], column.dtype
    rewards, terminations, truncations = _outcome_cells(writer)
    write_info, info_sizes = _info_writer(writer, board.now.infos), cells(board.now.infos.sizes)

    def step_with_one_array(row: int, action: Any) -> bool:
        result = members[row].step(action)
        if type(result) is not tuple or len(result) != 5:
            return record(row, result, autoreset)
        obs, reward, terminated, truncated, info = result
        if (
            terminated
            or truncated
            or type(reward) not in _NUMBERS
            or type(obs) is not ndarray
            or obs.shape != shape
            or obs.dtype is not dtype
        ):
            return record(row, result, autoreset)
        rewards[row] = reward
        terminations[row] = truncations[row] = False
        column[row] = obs
        if type(info) is dict and not info:
            info_sizes[row] = 0
        else:
            write_info(row, info)
        return False

    return step_with_one_array


def _outcome_cells(writer: RowWriter) -> tuple[Any, Any, Any]:
    return (
        cells(writer.board.rewards),
        cells(writer.board.terminated),
        cells(writer.board.truncated),
    )


def step_recorder(writer: RowWriter) -> Callable[[int, Any, bool], bool]:
    """The function that writes a step's result, and returns whether the env is now to be reset."""
    board = writer.board
    rewards, terminations, truncations = _outcome_cells(writer)
    write_now, write_final = frame_writer(writer, board.now), frame_writer(writer, board.final)

    def record(row: int, result: Any, autoreset: bool) -> bool:
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise TypeError(
                f"step() must return (obs, reward, terminated, truncated, info), not {result!r:.80}"
            ) from None
        try:
            # An older NumPy would take an array of one number too, but with a warning.
            rewards[row] = conform_reward(reward) if type(reward) is np.ndarray else reward
        except TypeError:
            rewards[row] = conform_reward(reward)
        terminations[row] = terminated
        truncations[row] = truncated
        if (terminated or truncated) and autoreset:
            write_final(row, obs, info)
            return True
        write_now(row, obs, info)
        return False

    return record


def frame_writer(writer: RowWriter, frame: Frame) -> Callable[[int, Any, Any], None]:
    """The function that writes one env's observation and info to `frame`."""
    layout = writer.board.observation_layout
    write_info = _info_writer(writer, frame.infos)
    fixed = [(place, leaf) for place, leaf in enumerate(layout.leaves) if not leaf.pickled]
    targets = [(array, *each) for array, each in zip(frame.arrays, fixed, strict=True)]
    pickled = [place for place, leaf in enumerate(layout.leaves) if leaf.pickled]

    def write_array(row: int, obs: Any, info: Any) -> None:
        frame.arrays[0][row] = conform_observation(layout.leaves[0], obs)
        write_info(row, info)

    def write_leaves(row: int, obs: Any, info: Any) -> None:
        parts = layout.split(obs, "obs")
        for array, place, leaf in targets:
            array[row] = conform_observation(leaf, parts[place])
        if frame.objects is not None:
            writer.put(frame.objects, row, dump_result([parts[place] for place in pickled]))
        write_info(row, info)

    return write_array if layout.is_one_array else write_leaves


def _info_writer(writer: RowWriter, parcels: BlobColumn) -> Callable[[int, Any], None]:
    sizes, slots = cells(parcels.sizes), parcels.bytes

    def write_info(row: int, info: Any) -> None:
        if type(info) is dict:
            if not info:
                sizes[row] = 0
                return
            values = info.values()
            record = record_format(*info, *map(type, values))
            if record is not None and (size := record.packing.size) <= SLOT_BYTES:
                try:
                    record.packing.pack_into(slots, row * SLOT_BYTES, record.header, *values)
                except struct.error:
                    pass
                else:
                    sizes[row] = size
                    return
        writer.put(parcels, row, encode_info(info))

    return write_info
