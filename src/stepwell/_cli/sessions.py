"""OpenEnv's own server, with an env of a pool behind each of its sessions."""

import asyncio
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI
from openenv.core.env_server.http_server import HTTPEnvServer
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State
from pydantic_core import to_jsonable_python

from stepwell._aio.env import AcquiredEnv
from stepwell._cli.output import print_error
from stepwell._envs.internals import internals
from stepwell._envs.pool import Pool
from stepwell._errors import EnvError, Error, UsageError
from stepwell._sources.openenv import is_adapted
from stepwell._values.leftovers import note_variables, take_changed_variables

LONGEST_MESSAGE = 4 << 20
# The other routes would take an env outside any session, or hold one with no connection.
_ROUTES = ("/ws", "/health")


class _AnyAction(Action, extra="allow"):  # type: ignore[misc, call-arg]
    """The env checks the fields, in its worker."""


class _AnyObservation(Observation, extra="allow"):  # type: ignore[misc, call-arg]
    """It has the fields that the env gave."""


class _Session(Environment):  # type: ignore[misc]
    """Holds an env from its first reset. The server admits no more sessions than there are envs.

    With `has_fields` the env is one of OpenEnv's, whose actions and observations go as they are.
    """

    SUPPORTS_CONCURRENT_SESSIONS = True
    reset = step = None  # The server awaits the two below instead.

    def __init__(self, pool: Pool, has_fields: bool) -> None:
        super().__init__()
        self._pool, self._has_fields = pool, has_fields
        self._holding = AsyncExitStack()
        self._env: AcquiredEnv | None = None
        self._state = State()

    @property
    def state(self) -> State:
        return self._state

    async def reset_async(
        self, seed: Any = None, episode_id: str | None = None, **options: Any
    ) -> Observation:
        state = State(episode_id=episode_id or str(uuid.uuid4()))
        if self._env is None:
            self._loop = asyncio.get_running_loop()
            self._env = await self._holding.enter_async_context(self._pool.acquire())
        with _briefly():
            if self._state.episode_id is None:
                with suppress(EnvError):  # The reset mends that, or says what is wrong.
                    await self._env.call(_note_variables)
            obs, info = await self._env.reset(seed=seed, options=options or None)
        self._state = state
        return self._observation(obs, info)

    async def step_async(self, action: Action) -> Observation:
        if self._env is None or self._state.episode_id is None:  # It is in another's episode.
            raise UsageError("this session has no episode yet. Reset first.")
        fields = action.model_dump(exclude_unset=True)
        if not self._has_fields and fields.keys() - {"metadata"} != {"action"}:
            raise UsageError('a step must be {"action": ...}, with no other field.')
        with _briefly():
            result = await self._env.step(fields if self._has_fields else fields["action"])
        obs, reward, terminated, truncated, info = result
        self._state.step_count += 1
        return self._observation(obs, info, reward, terminated or truncated, truncated)

    def close(self) -> None:
        """The server calls this in a thread."""
        if self._env is not None:
            asyncio.run_coroutine_threadsafe(self._leave_nothing(self._env), self._loop)

    async def _leave_nothing(self, env: AcquiredEnv) -> None:
        """Give the next session a new env, and a new process if this one has changed a module."""
        async with self._holding:
            is_spoilt = True
            with suppress(Error):
                is_spoilt = bool(await env.call(_take_changed_variables))
            await asyncio.to_thread(_renew, self._pool, env.id, is_spoilt)

    def _observation(
        self, obs: Any, info: Any, reward: Any = None, done: bool = False, truncated: bool = False
    ) -> Observation:
        fields = obs if self._has_fields else {"observation": obs, "truncated": truncated}
        return _AnyObservation(**_plain(fields), reward=reward, done=done, metadata=_plain(info))


def _note_variables(env: object) -> None:
    note_variables()


def _take_changed_variables(env: object) -> list[str]:
    return take_changed_variables()


def _renew(pool: Pool, row: int, is_spoilt: bool) -> None:
    """Close an env and build it again. The next holder of one that was killed starts its worker."""
    base = internals(pool).base
    base.driver.queries.wait(base.scope, base.driver.queries.rebuild(row))
    if is_spoilt:
        base.driver.workers.kill(base.scope.select([row]))


@contextmanager
def _briefly() -> Iterator[None]:
    """Tell the client what went wrong in one line, and the server's log where."""
    try:
        yield
    except EnvError as error:
        print_error(str(error))
        raise Error(f"{str(error).splitlines()[0].rstrip('.')}. Reset to go on.") from None


def _plain(value: Any) -> Any:
    """Return what JSON can hold of a value."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist()) if value.dtype.kind not in "biuf" else value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(_plain, value)]
    try:
        return value if isinstance(value, str | int | float | None) else to_jsonable_python(value)
    except ValueError:
        return repr(value)


def run_server(pool: Pool, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM."""
    session = partial(_Session, pool, *pool.call(is_adapted, ids=[0]))
    app = FastAPI()
    HTTPEnvServer(session, _AnyAction, _AnyObservation, pool.num_envs).register_routes(app)
    app.router.routes[:] = [route for route in app.routes if route.path in _ROUTES]
    config = uvicorn.Config(
        app,
        log_level="warning",
        ws_max_size=LONGEST_MESSAGE,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=2,
    )
    uvicorn.Server(config).run([listener])
