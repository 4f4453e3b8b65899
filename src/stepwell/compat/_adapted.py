"""Where an adapter's envs come from, and how their exceptions reach its caller."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from gymnasium import Space

from stepwell import kernels
from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._envs.pool import BackendName, EnvSource, OnError, Pool
from stepwell._errors import EnvError, Replaced, UsageError, warn
from stepwell._pool.arguments import WorkerEnv
from stepwell._pool.faults import JUST_RESET
from stepwell._seeding import Seed
from stepwell._transport.messages import Op

EnvsOrFactories: TypeAlias = Envs | EnvSource | Iterable[EnvSource] | kernels.Env


class PoolOptions(TypedDict, total=False):
    """The keywords of `Pool`, but for `autoreset`: each interface has its own rule for that."""

    num_envs: int | None
    env_kwargs: Mapping[str, Any] | None
    wrappers: Sequence[Callable[[Any], Any]]
    observation_space: Space[Any] | None
    action_space: Space[Any] | None
    reward_shape: tuple[int, ...]
    seed: Seed
    workers: int | None
    backend: BackendName | None
    on_error: OnError
    step_timeout: float | None
    reset_timeout: float | None
    call_timeout: float | None
    stall_after: float | None
    isolate_rng: bool | None
    initializer: Callable[[], object] | None
    worker_env: WorkerEnv | None
    ray_options: Mapping[str, Any] | None
    journal: bool
    scratch: bool
    memory_limit: float | None


POOL_OPTIONS = PoolOptions.__optional_keys__


class Adapted:
    """The envs of one adapter: a new pool, or the `Envs` that it was given.

    Attributes:
        envs: What the adapter drives. It steps by `op`, whatever the owner does.
    """

    def __init__(self, source: EnvsOrFactories, pool_options: Mapping[str, Any], op: Op) -> None:
        if unknown := sorted(pool_options.keys() - POOL_OPTIONS):
            raise TypeError(
                f"got the unexpected keywords {unknown}. "
                f"The pool's options are {', '.join(sorted(POOL_OPTIONS))}."
            )
        if not isinstance(source, Envs):
            if isinstance(source, Iterable) and not isinstance(source, Sequence):
                source = list(source)
            source = Pool(source, **pool_options)
        elif pool_options:
            raise UsageError(
                f"{sorted(pool_options)} cannot be applied to envs that are already running. "
                "Pass them to the pool."
            )
        self._owner = source
        self.envs = internals(source).fixed_view(op)
        internals(self.envs).set_advice(JUST_RESET)

    def close(self) -> None:
        self.envs.close()
        self._owner.close()


def rows_missing() -> Replaced:
    """Return the error for a `recv` that had no time limit, and yet lacks some envs' rows."""
    return Replaced("another thread has reset some of these envs meanwhile. Reset to go on.")


def warn_of_fork(
    option: str, method: str | None, source: EnvsOrFactories, pool_options: Mapping[str, Any]
) -> None:
    """Warn a program that asks for a fork, since it may count on its envs to inherit its state."""
    if method != "fork" or isinstance(source, Envs) or pool_options.get("initializer"):
        return
    if pool_options.get("backend") not in ("thread", "inline"):
        warn(
            f"{option}='fork' has no effect: workers are fresh interpreters, and do not inherit "
            f"what this program has set up. Pass initializer= for that, or leave {option} out."
        )


def as_env_raised(error: EnvError) -> Exception:
    """Return the env's own exception, as other libraries' vector envs would raise it.

    The pool's report becomes a note. A death or a timeout has none, and stays as it is.
    """
    cause = error.__cause__
    if type(error) is not EnvError or not isinstance(cause, Exception):
        return error
    if not cause.args:  # RLlib's handlers read `args[0]`.
        cause.args = (str(error).partition("\n")[0],)
    cause.add_note(str(error))
    return cause


def unwrapping(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call on a pool, and let an env's exception through as itself."""
    try:
        return call(*args, **kwargs)
    except EnvError as error:
        raised = as_env_raised(error)
    raise raised  # Out here, so that it is not chained to the error that it is the cause of.
