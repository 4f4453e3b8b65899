"""`evaluate` with a scripted Halite bot in the workers, against independent processes."""

import stepwell
from benchmarks.in_workers import HEADER, compare, evaluations, processes
from benchmarks.kaggle import plain_trainer, settings
from benchmarks.tables import table
from stepwell._platform import usable_cores


def bot(obs):
    """Build a shipyard, keep three ships, and move north from a poor cell."""
    halite, shipyards, ships = obs["players"][obs["player"]]
    if not shipyards:
        return dict.fromkeys(list(ships)[:1], "CONVERT")
    moves = {ship: "NORTH" for ship, (cell, _) in ships.items() if obs["halite"][cell] < 50}
    return moves | dict.fromkeys(shipyards if len(ships) < 3 and halite >= 500 else (), "SPAWN")


def play_bare():
    trainer = plain_trainer("halite")
    obs, done, steps = trainer.reset(), False, 0
    while not done:
        obs, _, done, _ = trainer.step(bot(obs))
        steps += 1
    return steps


def report() -> str:
    cores = usable_cores()
    ours = evaluations(
        stepwell.Pool("kaggle/halite", cores, env_kwargs=settings("halite")),
        lambda batch: [bot(obs) for obs in batch.obs],
        episodes=cores,
        in_workers=True,
    )
    job = f"Halite x {cores}, a scripted bot"
    return table(HEADER, [compare(job, ours, "Independent processes", processes(play_bare))])
