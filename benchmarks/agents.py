"""Multi-agent worlds on seats, beside independent processes and SuperSuit's vector env."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import gymnasium

import stepwell
from benchmarks.tables import Figure, beside
from stepwell._bench.contenders import ceiling_contender, random_actions
from stepwell._bench.race import Lap, lap_of, race
from stepwell._sources.multi_agent import as_game
from stepwell._system import machine
from tests.support.economy import make_economy


def make_spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


class Bare(gymnasium.Env):
    """A world that steps itself with drawn actions and hands nothing over, for the ceiling."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, make: Callable[[], Any]) -> None:
        self.world = make()
        game = as_game(self.world, None)
        draws = {agent: random_actions(game.action_space(agent)) for agent in game.agents()}
        self.actions = itertools.cycle(
            [{agent: next(own) for agent, own in draws.items()} for _ in range(251)]
        )

    def reset(self, *, seed=None, options=None):
        self.world.reset()

    def step(self, action):
        result = self.world.step(next(self.actions))
        over = result[2]["__all__"] if len(result) == 4 else not self.world.agents
        return None, 0.0, over, False, None


@contextmanager
def seats_contender(make: Callable[[], Any], worlds: int) -> Iterator[Lap]:
    """Each role's seat in lockstep on a thread of its own."""
    with ThreadPoolExecutor() as threads, stepwell.MultiAgentPool(make, worlds, seed=0) as pool:
        seats = [pool.seat(role) for role in pool.roles]
        draws = [random_actions(seat.action_space, seat.num_envs) for seat in seats]
        for seat in seats:
            seat.async_reset()
        for seat in seats:
            seat.recv()
        steps_per_second = 20.0

        def lap(seconds: float) -> float:
            # The seats must agree on when to stop, so the last lap's rate sets a count.
            nonlocal steps_per_second
            steps, started = max(1, round(steps_per_second * seconds)), perf_counter()

            def drive(seat: stepwell.Envs, actions: Iterator[Any]) -> None:
                for _ in range(steps):
                    seat.step(next(actions))

            list(threads.map(drive, seats, draws))
            steps_per_second = steps / (perf_counter() - started)
            return steps_per_second * worlds

        yield lap


@contextmanager
def supersuit_contender(worlds: int, processes: int) -> Iterator[Lap]:
    import supersuit

    one = supersuit.pettingzoo_env_to_vec_env_v1(make_spread())
    with closing(supersuit.concat_vec_envs_v1(one, worlds, num_cpus=processes)) as envs:
        actions = random_actions(envs.action_space, envs.num_envs)
        envs.reset(seed=0)

        def advance() -> int:
            envs.step(next(actions))
            return worlds

        yield lap_of(advance)


def report() -> list[Figure]:
    # SuperSuit forks, so it starts before there are threads or pipes to inherit.
    contenders = {count: supersuit_contender(32, count) for count in (machine.usable_cores(), 0)}
    contenders["seats"] = seats_contender(make_spread, 32)
    *peers, spread = race(contenders, rounds=15, seconds=0.2).values()
    contenders = {
        "seats": seats_contender(make_economy, 8),
        "ceiling": ceiling_contender(partial(Bare, make_economy), 8),
    }
    economy, ceiling = race(contenders, rounds=15, seconds=0.5).values()
    return [
        beside("AI Economist x 8, two seats on two threads", economy, "The ceiling", ceiling),
        beside("MPE's simple_spread x 32", spread, "SuperSuit", max(peers, key=lambda r: r.median)),
    ]
