"""`stepwell serve`: a pool behind OpenEnv's protocol."""

import ipaddress
import socket
import sys
from typing import Annotated

import typer

from stepwell._cli.loading import building, load_env
from stepwell._cli.options import Env, Kwargs, check_duration, count_option, parse_kwargs
from stepwell._envs.pool import Pool
from stepwell._errors import UsageError, missing_extra

_LEAST_TO_BUILD = 60.0  # A reset may have to start a worker, and import the env's libraries.


def serve(
    env: Env,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. There is no authentication.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="With 0, any free one.")
    ] = 8000,
    num_envs: Annotated[int, count_option("How many sessions there may be at once.")] = 8,
    timeout: Annotated[float, typer.Option(metavar="T", help="Seconds that a step may take.")] = 60,
    kwargs: Kwargs = None,
) -> None:
    """Serve an env to OpenEnv's clients. Each session has a process of its own."""
    if not _is_loopback(host):
        print(
            "warning: this server has no authentication. Whoever can reach its address can use its "
            "envs, which run as your user.",
            file=sys.stderr,
        )
    check_duration(timeout, "--timeout")
    source, env_kwargs = load_env(env), parse_kwargs(kwargs)
    try:
        from stepwell._cli.sessions import run_server
    except ImportError as error:
        raise missing_extra("stepwell serve", "openenv", error) from None
    with _listen(host, port) as listener:
        with building(env):
            pool = Pool(
                source,
                num_envs,
                env_kwargs=env_kwargs,
                workers=num_envs,  # So that a hang or a crash costs no other session.
                backend="process",
                step_timeout=timeout,
                reset_timeout=max(timeout, _LEAST_TO_BUILD),
                stall_after=None,
            )
        with pool:
            name = f"[{host}]" if ":" in host else host
            url = f"http://{name}:{listener.getsockname()[1]}"
            print(f"Serving {num_envs} x {env} at {url}", flush=True)
            run_server(pool, listener)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise UsageError(f"cannot listen there: {error}. Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener
