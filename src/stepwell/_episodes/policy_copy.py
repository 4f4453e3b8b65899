"""Copies a policy to the workers, and raises where a copy would silently go wrong.

Each copy draws random numbers of its own, and sees the caller's module settings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stepwell._batch import Batch
from stepwell._engines.python.generators import Generators
from stepwell._episodes.policy import Policy
from stepwell._episodes.policy_parts import (
    Part,
    as_array,
    digest,
    is_array,
    is_generator,
    is_key,
    parts_of,
    reseed,
    states_of,
)
from stepwell._errors import UsageError
from stepwell._seeding import derive_seed
from stepwell._system.signals import pass_on_if_from_handler
from stepwell._values.pickling import Sealed, dump_result
from stepwell._values.settings import Settings
from stepwell._values.spaces import Array
from stepwell._values.user_modules import user_modules

# What a copy has changed in arrays with an entry for each env: a path, an index, and the values.
Changes = list[tuple[str, tuple[Any, ...], Any]]


class Parcel(NamedTuple):
    """What one worker gets. The `settings` are None where it shares the caller's modules."""

    policy: Sealed[Policy]
    settings: Settings | None
    module_arrays: dict[str, Any]  # The digests of those that the policy reads, by path.
    seed: int
    ids: Array  # The caller's for this worker's envs.
    num_envs: int  # Of all workers.


class Original:
    """The caller's policy, as it stands now."""

    def __init__(self, policy: Policy, seed: int, num_envs: int, *, remote: bool) -> None:
        try:
            self._sealed = Sealed(policy, remote=True)  # For threads too, so that each has its own.
        except Exception as error:
            pass_on_if_from_handler(error)
            raise UsageError(
                f"with in_workers=True the policy is copied to each worker, but it cannot be "
                f"pickled ({type(error).__name__}: {error}). Let it make such objects at its "
                "first call, or leave in_workers out."
            ) from error
        self._seed, self._num_envs = seed, num_envs
        self._settings = Settings.here() if remote else None
        own = self._settings.files if self._settings else user_modules()
        self._parts = parts_of(policy, own)
        self._module_arrays = {
            path: digest(part.value)
            for path, part in self._parts.items()
            if remote and part.variable.rpartition(".")[0] and _is_module_array(part)
        }

    def parcel(self, ids: Array, number: int = 0) -> Parcel:
        seed = derive_seed(self._seed, f"copy {number} at {ids[0]}")
        return Parcel(self._sealed, self._settings, self._module_arrays, seed, ids, self._num_envs)

    def take_over(self, changes: Changes) -> None:
        for path, index, values in changes:
            if path not in self._parts:
                raise _lost_change(path)
            target = self._parts[path].value
            (target.detach() if hasattr(target, "detach") else target)[index] = values


class Copy:
    """A worker's copy of the policy. It is called with the worker's own ids.

    It may change only what it keeps for each env, since the caller's policy would lack the rest.
    If it `is_renewed`, the caller sends a new one for each rollout, so that state has to be in
    arrays, whose entries `changes` gives back. Otherwise it ends with its episodes.
    """

    def __init__(self, parcel: Parcel, *, is_renewed: bool) -> None:
        self._parcel, self._is_renewed = parcel, is_renewed
        self._policy = parcel.policy.open(renew_classes=True)
        self._own = parcel.settings.files if parcel.settings else user_modules()
        self._within: Callable[..., Any] = _call
        if parcel.settings is not None:
            self._within = parcel.settings.around(
                Generators(parcel.seed).around(_call), but_arrays=True
            )
        self._calls = self._calls_at_check = 0
        self._generators: dict[int, Any] = {}  # Those that have been seeded, by their `id`.
        self._digests: dict[str, Any] | None = None  # What later changes are measured against.
        self._of_others: dict[str, tuple[Any, list[Any]]] = {}  # Digests of per-env arrays.
        self._within(self._prepare)
        self._undrawn = None if is_renewed else self._within(states_of, self._generators.values())

    def __call__(self, batch: Batch) -> Any:
        batch.ids = self._parcel.ids[batch.ids]
        self._calls += 1
        if self._calls == 1 and not self._is_renewed:
            return self._within(self._call_first, batch)
        if self._calls == 2:  # A first call may set things up, as it does in every copy.
            self._within(lambda: self._take_digests(self._state()))
        return self._within(self._policy, batch)

    def _call_first(self, batch: Batch) -> Any:
        """Call the policy, and again if it has made a generator, which is seeded in between.

        Such a generator might start out alike in all copies. Every row begins an episode, so a
        recurrent policy forgets the first answer.
        """
        untouched = Sealed.of_pickle(dump_result(batch))
        answer = self._policy(batch)
        return self._policy(untouched.open()) if self._seed(self._state()) else answer

    def _seed(self, values: dict[str, Any]) -> bool:
        """Seed the new generators among these values, and return whether there were any."""
        count = len(self._generators)
        for path, value in values.items():
            if self._is_unseeded(value):
                self._generators[id(value)] = value
                reseed(value, derive_seed(self._parcel.seed, path))
        return len(self._generators) > count

    def _is_unseeded(self, value: Any) -> bool:
        return is_generator(value) and id(value) not in self._generators

    def has_drawn(self) -> bool:
        """Return whether the policy may have drawn a random number so far."""
        if any(self._is_unseeded(part.value) for part in self._within(self._parts).values()):
            return True
        return bool(self._within(states_of, self._generators.values()) != self._undrawn)

    def _parts(self, *, by_env: bool = True) -> dict[str, Part]:
        """Return the policy's parts, without those of modules that are shared with the caller."""
        parts = parts_of(self._policy, self._own, lambda each: not by_env and self._is_by_env(each))
        has_own_modules = self._parcel.settings is not None
        return {path: p for path, p in parts.items() if has_own_modules or not p.is_shared}

    def _is_by_env(self, value: Any) -> bool:
        """Return whether this is a list with an entry for each env, or a dict by their ids."""
        count = self._parcel.num_envs
        if issubclass(type(value), dict):
            return all(isinstance(key, int | np.integer) and 0 <= key < count for key in value)
        return type(value) is list and len(value) == count

    def _state(self) -> dict[str, Any]:
        parts = self._parts(by_env=self._is_renewed)
        return {path: part.value for path, part in parts.items() if not part.is_private}

    def _prepare(self) -> None:
        parcel, parts = self._parcel, self._parts()
        self._seed({path: part.value for path, part in parts.items()})
        for path, part in parts.items():
            is_compared = path in parcel.module_arrays and _is_module_array(part)
            if is_compared and digest(part.value) != parcel.module_arrays[path]:
                raise UsageError(
                    f"the policy reads {path}, which has other values in the worker than in your "
                    f"process. Keep {part.variable} in the policy itself, as an attribute or in "
                    "functools.partial, so that it is copied. If each process is to have its own, "
                    "begin its name with an underscore."
                )
        if self._is_renewed or any(is_key(part.value) for part in parts.values()):
            self._take_digests(self._state())

    def _take_digests(self, state: dict[str, Any]) -> None:
        self._digests = {path: digest(value) for path, value in state.items()}
        if self._is_renewed and self._calls:  # What the first call wrote has to come back too.
            return
        for path, value in state.items():
            if is_array(value) and self._parcel.num_envs in value.shape and not is_key(value):
                self._of_others[path] = self._digests[path], self._without_own_envs(value)

    def _without_own_envs(self, value: Any) -> list[Any]:
        """Return a digest of the other workers' entries, for each axis with an entry per env."""
        array, parcel = as_array(value), self._parcel
        return [
            digest(np.delete(array, parcel.ids, axis)) if size == parcel.num_envs else None
            for axis, size in enumerate(array.shape)
        ]

    def check_now_and_then(self) -> None:
        """Raise as `changes` does, at doubling intervals: it reads all of the policy's weights."""
        if self._calls > 2 * self._calls_at_check:
            self._calls_at_check = self._calls
            self.changes()

    def changes(self) -> Changes:
        """Return the changes that the caller can take over, and raise for those that go wrong."""
        if self._digests is None:
            return []
        changes: Changes = self._within(self._changes, self._digests)
        return changes

    def _changes(self, earlier: dict[str, Any]) -> Changes:
        state, changes = self._state(), []
        for path in earlier | state:
            value: Any = state.get(path)
            now = digest(value) if path in state else None
            if index := self._own_entries(path, value, now):
                if self._is_renewed:
                    entries = value.detach() if hasattr(value, "detach") else value
                    changes.append((path, index, entries[index]))
            elif now != earlier.get(path) or self._is_unseeded(value):
                has_key = any(map(is_key, state.values()))
                raise _shared_key(path) if has_key else _lost_change(path)
        return changes

    def _own_entries(self, path: str, value: Any, now: Any) -> tuple[Any, ...] | None:
        """Return the index of this worker's envs, if the array has changed there and only there."""
        at_first, others = self._of_others.get(path, (None, []))
        is_alike = at_first and is_array(value) and now and now[:2] == at_first[:2]
        if not is_alike or now == at_first:
            return None
        if self._is_renewed and hasattr(value, "at"):  # JAX's cannot be written.
            return None
        for axis, (old, new) in enumerate(zip(others, self._without_own_envs(value), strict=True)):
            if old is not None and old == new:
                return *[slice(None)] * axis, self._parcel.ids.tolist()
        return None


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _is_module_array(part: Part) -> bool:
    return part.is_shared and not part.is_private and is_array(part.value)


def _lost_change(path: str) -> UsageError:
    return UsageError(
        f"the policy changed {path} in a worker, and neither your policy nor its other copies "
        "would have that change. A copy may write an array with an entry for each env, at "
        "batch.ids. Make other changes outside the policy's calls, or leave in_workers out."
    )


def _shared_key(path: str) -> UsageError:
    return UsageError(
        f"the policy holds a random key and changed {path}, so its copies in the workers would "
        "draw the same numbers. Make a key in each call, as by "
        "jax.random.key(numpy.random.randint(2**31)), or leave in_workers out."
    )
