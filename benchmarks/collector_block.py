"""Reproduces the block of collector threads on plain kaggle-environments, and shows its cause.

    python -m benchmarks.collector_block [halite] [football]

No stepwell is involved. Each experiment runs in a process of its own, under a watchdog.
"""

import json
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path

OPPONENTS = {"halite": ["random"] * 3, "football": ["do_nothing"]}
ACTIONS = {"halite": {}, "football": [5]}
ROUNDS = 20
WATCHDOG_SECONDS = 100


def make_trainer(game, opponents=None, **configuration):
    from kaggle_environments import make

    return make(game, configuration).train([None, *(opponents or OPPONENTS[game])])


def collect_in_threads(game):
    """The users' program: a thread per env, a line of progress per step, and a queue."""
    trainers, results, deaths = (
        [make_trainer(game, episodeSteps=40) for _ in "ab"],
        queue.Queue(),
        [],
    )
    threading.excepthook = lambda death: deaths.append(repr(death.exc_value))

    def collector(trainer):
        trainer.reset()
        while not trainer.step(ACTIONS[game])[2]:
            print("step")
        results.put("episode")

    for round_number in range(ROUNDS):
        threads = [threading.Thread(target=collector, args=[each]) for each in trainers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        # With every thread gone and a result missing, `results.get()` could never return.
        if results.qsize() < len(threads) * (round_number + 1):
            return {"blocked": True, "round": round_number, "deaths": deaths}
    return {"blocked": False}


def overlap_two_steps(game):
    """Force the order that does the harm: A starts a step, B starts one, A ends, B ends."""
    a_inside, b_inside, a_left = threading.Event(), threading.Event(), threading.Event()

    def trainer_that_pauses(arrived, until):
        def opponent(observation):
            arrived.set()
            until.wait()
            return ACTIONS[game]

        return make_trainer(game, [opponent], actTimeout=WATCHDOG_SECONDS)

    a, b = trainer_that_pauses(a_inside, b_inside), trainer_that_pauses(b_inside, a_left)
    first = threading.Thread(target=lambda: (a.step(ACTIONS[game]), a_left.set()))
    first.start()
    a_inside.wait()
    b.step(ACTIONS[game])
    first.join()
    return {
        name: f"{'a closed' if stream.closed else 'an open'} {type(stream).__name__}"
        for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr))
    }


def under_watchdog(experiment, game):
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.collector_block", "--run", experiment.__name__, game],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=WATCHDOG_SECONDS,
    )
    if finished.returncode:
        raise SystemExit(f"the experiment on {game} failed:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])


def main(games):
    if unknown := set(games) - OPPONENTS.keys():
        raise SystemExit(f"choose from {' and '.join(OPPONENTS)}, not {', '.join(unknown)}")
    for game in games:
        outcome = under_watchdog(collect_in_threads, game)
        if outcome["blocked"]:
            print(f"{game}: blocked in round {outcome['round']}, with no traceback to see")
            for death in outcome["deaths"]:
                print(f"  a collector died of {death}")
        else:
            print(f"{game}: finished {ROUNDS} rounds")
        streams = under_watchdog(overlap_two_steps, game)
        print(
            f"  after two steps overlap, sys.stdout is {streams['stdout']} "
            f"and sys.stderr is {streams['stderr']}"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        print(json.dumps(globals()[sys.argv[2]](sys.argv[3])), file=sys.__stdout__, flush=True)
        os._exit(0)  # An ordinary exit would fail to flush the closed sys.stdout.
    main(sys.argv[1:] or list(OPPONENTS))
