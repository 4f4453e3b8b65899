"""Gymnasium's vector interface, in place of `AsyncVectorEnv`, `SyncVectorEnv` and `make_vec`."""

import copy
import math
import multiprocessing
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Literal, Unpack

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec, VectorizeMode
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from stepwell._envs.internals import internals
from stepwell._errors import UsageError
from stepwell._pool.arguments import check_count
from stepwell._pool.calls import function_of
from stepwell._sources.registry import find_spec
from stepwell._system import monotonic
from stepwell._system.signals import LONGEST_SLEEP
from stepwell._transport.messages import Op
from stepwell.compat._adapted import (
    POOL_OPTIONS,
    Adapted,
    EnvsOrFactories,
    PoolOptions,
    unwrapping,
    warn_of_fork,
)
from stepwell.compat._vector_arguments import (
    ObservationMode,
    observation_spaces,
    reset_arguments,
)
from stepwell.compat._vector_rounds import Rounds, StepResult

__all__ = ["VectorEnv", "make_vec"]

_Call = Literal["reset", "step", "call"]
_OPS = {
    AutoresetMode.NEXT_STEP: Op.STEP_OR_RESET,
    AutoresetMode.SAME_STEP: Op.STEP_WITH_AUTORESET,
    AutoresetMode.DISABLED: Op.STEP,
}


class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """A Gymnasium vector env whose envs run in a pool.

    Seeds, autoreset and infos follow Gymnasium, and an env's exception keeps its type.

    Args:
        env_fns: A factory per env; or a pool, a view or a seat, which is closed with this object.
        shared_memory: Has no effect: each part of an observation travels the fastest way it can.
        copy: False saves a copy of the observations, which must then be left unchanged.
        context: Workers are always fresh interpreters, so "fork" gets a warning.
        daemon: Has no effect: workers end with their parent, and may have children.
        worker: Must be None.
        observation_mode: "same", "different", or the batched and the single observation space.
        autoreset_mode: "NextStep", "SameStep" or "Disabled", or the `AutoresetMode`.
        max_concurrency: The default for `workers`.
        **pool_options: Keywords of `stepwell.Pool`, such as `workers` or `step_timeout`.
    """

    def __init__(
        self,
        env_fns: EnvsOrFactories,
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        **pool_options: Unpack[PoolOptions],
    ) -> None:
        if worker is not None:
            raise UsageError("a custom worker cannot be used. Put its logic in an env wrapper.")
        if max_concurrency is not None:
            pool_options.setdefault("workers", check_count(max_concurrency, "max_concurrency"))
        self.env_fns, self.copy, self.observation_mode = env_fns, copy, observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)

        warn_of_fork("context", context, env_fns, pool_options)
        self._adapted: Adapted = unwrapping(
            Adapted, env_fns, pool_options, _OPS[self.autoreset_mode]
        )
        self._envs = envs = self._adapted.envs
        try:
            spaces = observation_spaces(envs, observation_mode)
        except BaseException:
            self._adapted.close()
            raise
        self.observation_space, self.single_observation_space = spaces
        self.num_envs = envs.num_envs
        self.single_action_space: Space[Any] = envs.action_space
        self.action_space = batch_space(envs.action_space, envs.num_envs)
        self.metadata = {**envs.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = envs.render_mode

        self._rounds = Rounds(envs, self.autoreset_mode, self._add_info, copy=copy)
        self._pending: _Call | None = None
        self._gave_up = False  # The wait for the pending call was left, so a reset may replace it.
        self._called: Future[tuple[Any, ...]] = Future()

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those of `options["reset_mask"]`, and return `(obs, infos)`.

        With an integer `seed`, env `i` gets `seed + i`.
        """
        self.reset_async(seed, options)
        return self.reset_wait()

    def reset_async(
        self,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        """Ask for a reset. It may replace a call whose wait timed out or was interrupted."""
        self._check_free("reset_async", replaces=self._gave_up)
        self._rounds.ask_reset(*reset_arguments(self.num_envs, seed, options))
        self._pending, self._gave_up = "reset", False

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Wait for `reset_async`, and return what `reset` does.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`: wait again, or reset.
        """
        obs, *_, info = self._wait("reset", timeout)
        return obs, info

    def step(self, actions: Any) -> StepResult:
        """Step all envs, and return `(obs, rewards, terminations, truncations, infos)`.

        The actions are cast to the dtype of their space. One that does not fit is a `UsageError`.
        """
        if self._pending or self.closed:
            self._check_free("step")
        try:
            self._pending, self._gave_up = "step", True
            result: StepResult = unwrapping(self._rounds.step, actions)
        finally:
            self._end_wait()
        return result

    def step_async(self, actions: Any) -> None:
        """Ask for a step, and return."""
        self._check_free("step_async")
        self._rounds.ask_step(actions)
        self._pending = "step"

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """Wait for `step_async`, and return what `step` does.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`: wait again, or reset.
        """
        return self._wait("step", timeout)

    def snapshot(self) -> list[bytes]:
        """Return bytes for each env, with any autoreset that is pending. See `Envs.snapshot`."""
        self._check_free("snapshot")
        return list(self._envs.snapshot())

    def restore(self, snapshots: bytes | Sequence[bytes]) -> tuple[Any, dict[str, Any]]:
        """Put the envs where snapshots were taken, and return `(obs, infos)` there."""
        self._check_free("restore", replaces=self._gave_up)
        try:
            result: tuple[Any, dict[str, Any]] = unwrapping(self._rounds.restore, snapshots)
        finally:
            self._end_wait()
        return result

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return each env's attribute `name`, or the result of calling it if it is callable."""
        return self._prepare_call(name, args, kwargs)()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a `call`, and return."""
        call = self._prepare_call(name, args, kwargs)
        self._pending, self._called = "call", Future()
        threading.Thread(target=_fulfil, args=(self._called, call), daemon=True).start()

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Wait for `call_async`, and return what `call` does.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`: wait again, or reset.
        """
        self._begin_wait("call")
        deadline = monotonic() + (math.inf if timeout is None else timeout)
        while not wait([self._called], min(deadline - monotonic(), LONGEST_SLEEP)).done:
            if monotonic() >= deadline:
                raise _timed_out("call", timeout)
        self._pending, self._gave_up = None, False
        return self._called.result()

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return each env's attribute `name`. As in Gymnasium, a method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Spread a list or a tuple over the envs, or give any other value to each."""
        self._check_free("set_attr")
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"got {len(values)} values for {self.num_envs} envs.")
        self._envs.set_attr(name, values)

    def render(self) -> tuple[Any, ...]:
        """Return a frame per env."""
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's generator."""
        return self.get_attr("np_random_seed")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the pool, for `close`. The arguments have no effect, since that never hangs."""
        self._adapted.close()

    def __del__(self) -> None:
        """Gymnasium 1.2 would close here, even a pool that others use. Pools close themselves."""

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("this vector env is closed. Make a new one.")

    def _check_free(self, caller: str, *, replaces: bool = False) -> None:
        self._check_open()
        if self._pending and not replaces:
            raise AlreadyPendingCallError(
                f"{caller}() was called while a {self._pending} is pending. "
                f"Call {self._pending}_wait() first.",
                self._pending,
            )

    def _begin_wait(self, call: _Call) -> None:
        self._check_open()
        if self._pending != call:
            raise NoAsyncCallError(f"{call}_wait() needs a {call}_async() before it.", call)
        self._gave_up = True

    def _end_wait(self) -> None:
        if not self._rounds.in_progress:
            self._pending, self._gave_up = None, False

    def _wait(self, call: _Call, timeout: float | None) -> StepResult:
        self._begin_wait(call)
        try:
            result: StepResult | None = unwrapping(self._rounds.collect, timeout)
        finally:
            self._end_wait()
        if result is None:
            raise _timed_out(call, timeout)
        return result

    def _prepare_call(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], tuple[Any, ...]]:
        self._check_free("call")
        if name in ("reset", "step", "close"):
            raise ValueError(f"call({name!r}) would bypass the vector env. Use its own {name}().")
        function, what = function_of(name, args, kwargs)
        return lambda: tuple(internals(self._envs).apply(function, None, what))


def _timed_out(call: _Call, timeout: float | None) -> multiprocessing.TimeoutError:
    return multiprocessing.TimeoutError(
        f"{call}_wait() timed out after {timeout} s. Wait again, or call reset() or close()."
    )


def _fulfil(future: Future[Any], call: Callable[[], Any]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Callable[[Any], Any]] | None = None,
    **kwargs: Any,
) -> gymnasium.vector.VectorEnv[Any, Any, Any]:
    """Make a `VectorEnv` from any id that `stepwell.Pool` knows, or from a spec.

    `vectorization_mode` is checked and has no effect. `vector_kwargs` go to `VectorEnv`, and so do
    `autoreset_mode` and the pool's options among `kwargs`. The rest go to each env, as do the
    entries of `env_kwargs`, which is the way for an env's argument called `seed` or `backend`.

    An id with only a `vector_entry_point` has no single env to run in a pool, so it gives what
    Gymnasium's `make_vec` does.
    """
    source: Any = id
    spec = id if isinstance(id, EnvSpec) else _registered_spec(id)
    if spec is not None and spec.entry_point is None:
        arguments = num_envs, vectorization_mode, vector_kwargs, wrappers
        return gymnasium.make_vec(spec, *arguments, **kwargs)
    stored: dict[str, Any] = {}
    if isinstance(id, EnvSpec):
        # The spec of a vector env holds the arguments that made it among its kwargs.
        stored = dict(id.kwargs)
        stored.pop("vectorization_mode", None)
        num_envs = stored.pop("num_envs", num_envs)
        vector_kwargs = stored.pop("vector_kwargs", vector_kwargs)
        wrappers = stored.pop("wrappers", wrappers)
        source = partial(gymnasium.make, _with_kwargs(id, {}))
    if vectorization_mode is not None:
        VectorizeMode(vectorization_mode)
    options = dict(vector_kwargs or {})
    options |= {key: kwargs.pop(key) for key in {*POOL_OPTIONS, "autoreset_mode"} & kwargs.keys()}
    kwargs = stored | kwargs | dict(options.pop("env_kwargs", None) or {})
    envs = VectorEnv(
        source, num_envs=num_envs, env_kwargs=kwargs, wrappers=wrappers or (), **options
    )
    if spec is not None:
        made_with = {"num_envs": num_envs, "vector_kwargs": options, "wrappers": wrappers}
        made_with = {key: value for key, value in made_with.items() if value}
        envs.spec = _with_kwargs(spec, spec.kwargs | kwargs | made_with)
    return envs


def _registered_spec(env_id: Any) -> EnvSpec | None:
    return find_spec(env_id) if isinstance(env_id, str) else None


def _with_kwargs(spec: EnvSpec, kwargs: dict[str, Any]) -> EnvSpec:
    spec = copy.copy(spec)
    spec.kwargs = kwargs
    return spec
