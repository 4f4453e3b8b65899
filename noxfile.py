"""The checks that need environments of their own, because the libraries' pins conflict."""

import os
from pathlib import Path

import nox

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "stepwell"
TORCH = "torch==2.13.0"  # Pinned, because a newer one can mean gigabytes of CUDA.

nox.options.envdir = str(CACHE / "nox")
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"


def run_tests(session: nox.Session, *folders: str) -> None:
    """`nox -s NAME -- COMMAND...` runs that command in the environment instead."""
    session.run(*(session.posargs or ["pytest", "--durations=5", *folders]))


@nox.session
def libraries(session: nox.Session) -> None:
    """The newest Gymnasium, with the engines, trainers and multi-agent libraries."""
    session.install(TORCH)
    session.install(
        "-e",
        ".[test,fast,mujoco,atari,minari,plot]",
        "dm-env[test_utils]",
        "envpool",
        "joblib",
        "mpe2",
        "pettingzoo",
        "pygame-ce",
        "stable-baselines3",
        "supersuit",
        "torchrl",
        *("scipy", "lz4", "pycryptodome", "GPUtil"),  # For the AI Economist, whose pins are stale.
    )
    session.install("--no-deps", "ai-economist==1.7.1")
    elsewhere = [f"--ignore=integration/{name}" for name in ("kaggle", "ray")]
    run_tests(session, "integration", *elsewhere)


@nox.session
def kaggle(session: nox.Session) -> None:
    """Kaggle's games, on the Gymnasium that they pin."""
    session.install("-e", ".[test,kaggle]")
    run_tests(session, "integration/kaggle")


@nox.session
def ray(session: nox.Session) -> None:
    """Ray and RLlib, on the Gymnasium that they pin."""
    session.install(TORCH)
    session.install("-e", ".[test,ray]", "ray[rllib]", "gymnasium[mujoco]", "joblib")
    run_tests(session, "integration/ray")


@nox.session
def oldest(session: nox.Session) -> None:
    """The light suite on the oldest Gymnasium and NumPy, and on the portable platform path."""
    session.install("-e", ".[test]", "gymnasium==1.2.0", "numpy==2.0.*")
    session.env["STEPWELL_PORTABLE"] = "1"
    run_tests(session, "tests")
