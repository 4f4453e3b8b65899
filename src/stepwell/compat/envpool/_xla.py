"""`xla()`: the adapter's calls as callbacks, which JAX can trace."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.tree_util import DictKey, GetAttrKey

from stepwell._errors import UsageError
from stepwell._values.spaces import Array

_HANDLE = np.zeros(8, np.uint8)

Calls = tuple[Any, Callable[..., Any], Callable[..., Any], Callable[..., Any]]


class Adapter(Protocol):
    def send(self, action: Any, env_id: Any) -> None: ...
    def recv(self) -> Any: ...
    def step(self, action: Any, env_id: Any) -> Any: ...


def xla_calls(envs: Adapter, no_rows: Any, batch_size: int) -> Calls:
    """`no_rows` is what `recv` would return for an empty batch, and shows JAX the types.

    The handle holds nothing. It passes through every callback, which keeps them in order. JAX's
    own ordered effects would do that too, but one that has raised fails all later ones.
    """
    receiving, stepping = (_traceable(call, no_rows, batch_size) for call in (envs.recv, envs.step))
    sending = _traceable(envs.send, (), batch_size)

    def recv(handle: Any) -> Any:
        return receiving(handle)

    def send(handle: Any, action: Any, env_id: Any = None) -> Any:
        return sending(handle, action, env_id)[0]

    def step(handle: Any, action: Any, env_id: Any = None) -> Any:
        return stepping(handle, action, env_id)

    return _HANDLE.copy(), recv, send, step


def _traceable(call: Callable[..., Any], no_rows: Any, batch_size: int) -> Callable[..., Any]:
    """Wrap a call so that it takes the handle first, and returns the next one with its result."""
    columns, nesting = jax.tree_util.tree_flatten_with_path(no_rows)
    types = [_HANDLE, *(_type_of(column, batch_size) for _, column in columns)]

    def run(_: Any, *arguments: Any) -> list[Array]:
        result = call(*jax.tree.map(np.asarray, arguments))
        return [_HANDLE, *(_column_at(path, result, batch_size) for path, _ in columns)]

    def write(_: Any, buffers: list[Any], *arguments: Any) -> None:
        for buffer, column in zip(buffers, run(*arguments), strict=True):
            np.asarray(buffer)[...] = column

    def cast(*arguments: Any) -> list[Array]:
        return [np.asarray(c, kind.dtype) for c, kind in zip(run(*arguments), types, strict=True)]

    # Writing into XLA's own buffers takes half the time, but NumPy cannot reach an accelerator's.
    callback: Callable[..., Any] = partial(io_callback, cast, types)
    if jax.default_backend() == "cpu":
        callback = buffer_callback(write, types, has_side_effect=True, vmap_method="sequential")

    def traceable(*arguments: Any) -> tuple[Any, Any]:
        handle, *results = callback(*arguments)
        return handle, nesting.unflatten(results)

    return traceable


def _type_of(column: Array, batch_size: int) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(column.dtype)
    return jax.ShapeDtypeStruct((batch_size, *column.shape[1:]), dtype)


def _column_at(path: tuple[Any, ...], result: Any, batch_size: int) -> Any:
    """Return one of the arrays that JAX was told of. A result may have further ones."""
    for step in path:
        if type(step) is GetAttrKey:
            result = getattr(result, step.name)
        else:
            result = result[step.key if type(step) is DictKey else step.idx]
    if len(result) != batch_size:
        raise UsageError(
            f"under xla() every result has batch_size={batch_size} rows, but only "
            f"{len(result)} envs were in flight. Send an action for each row that you received."
        )
    return result
