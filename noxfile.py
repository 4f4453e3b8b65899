"""The checks that need environments of their own, because the libraries' pins conflict."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import nox

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "stepwell"
NEWEST_PYTHON = "3.15"
TORCH = "torch==2.13.0"  # Pinned, because a newer one can mean gigabytes of CUDA.
FOOTBALL_PACKAGES = [
    *("build-essential", "cmake", "libegl1-mesa-dev", "libgl1-mesa-dev"),
    *(f"libsdl2{part}-dev" for part in ("", "-gfx", "-image", "-ttf")),
    *(f"libboost-{part}-dev" for part in ("filesystem", "python", "system", "thread")),
]

nox.options.envdir = str(CACHE / "nox")
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"


def run_tests(session: nox.Session, *arguments: str) -> None:
    """`nox -s NAME -- COMMAND...` runs that command in the environment instead."""
    session.run(
        *(session.posargs or ["pytest", "--durations=5", "-m", "slow or not slow", *arguments])
    )


@nox.session
def libraries(session: nox.Session) -> None:
    """The newest Gymnasium, with the engines, trainers and multi-agent libraries."""
    session.install(TORCH)
    session.install(
        "-e",
        ".[test,fast,mujoco,atari,minari,parquet,plot]",
        *("dm-env", "dm-tree", "absl-py"),  # Old pips overlook the extra that names these.
        "envpool",
        "hydra-core",
        "joblib",
        "minigrid",
        "mo-gymnasium",
        "mpe2",
        "opencv-python-headless",
        "pandas",
        "pettingzoo",
        "pygame-ce",
        "stable-baselines3",
        "supersuit",
        "tianshou",
        "torchrl",
        *("scipy", "lz4", "pycryptodome", "GPUtil"),  # For the AI Economist, whose pins are stale.
    )
    session.install("--no-deps", "ai-economist==1.7.1")
    elsewhere = [f"--ignore=integration/{name}" for name in ("kaggle", "ray")]
    run_tests(session, "integration", *elsewhere, "-n", "2")


@nox.session
def kaggle(session: nox.Session) -> None:
    """Kaggle's games, on the Gymnasium that they pin, and three releases of old Gym."""
    install_system_packages(session, FOOTBALL_PACKAGES)
    session.install("-e", ".[test,kaggle]")
    # gfootball is installed without its dependencies, whose pins are stale.
    session.install("gym==0.25.2", "absl-py", "opencv-python-headless", "scipy", "six")
    session.install("wheel", "setuptools<70")
    wheels = CACHE / "wheels"
    if not any(wheels.glob("gfootball-2.10.2-cp{}{}-*.whl".format(*sys.version_info))):
        build = ("pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", str(wheels))
        session.run_install(*build, "gfootball==2.10.2")
    session.install("--no-deps", "--no-index", "--find-links", str(wheels), "gfootball==2.10.2")
    other_gyms = {release: CACHE / f"gym-{release}" for release in ("0.17.3", "0.26.2")}
    for release, folder in other_gyms.items():
        if not folder.exists():
            session.install("--no-deps", "--target", str(folder), f"gym=={release}")
    run_tests(session, "integration/kaggle", "-n", "2")
    for folder in () if session.posargs else other_gyms.values():
        session.run(
            "pytest", "-n0", "integration/kaggle/test_real_gym.py", env={"PYTHONPATH": str(folder)}
        )


def install_system_packages(session: nox.Session, packages: list[str]) -> None:
    """With Debian's tools, and only if one is missing."""
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ", *packages]
    states = subprocess.run(query, capture_output=True, text=True).stdout.split()
    if states != ["installed"] * len(packages):
        as_root = ["sudo"] if os.geteuid() else []
        apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        session.run_install(*apt, "update", external=True)
        session.run_install(*apt, "install", "--no-install-recommends", *packages, external=True)


@nox.session
def ray(session: nox.Session) -> None:
    """Ray and RLlib, on the Gymnasium that they pin."""
    session.install(TORCH)
    session.install("-e", ".[test,ray]", "ray[rllib]", "gymnasium[mujoco]", "joblib")
    run_tests(session, "integration/ray", "-n", "0")


@nox.session
def oldest(session: nox.Session) -> None:
    """The core's lower bounds, with nothing but this environment on the PATH.

    First a program with no other library at hand, then the light suite on the portable path and
    on the Python twins.
    """
    core = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    lower_bounds = [requirement.replace(">=", "==") for requirement in core]
    if not session.posargs:
        session.run_install("pip", "uninstall", "--quiet", "--yes", "psutil", silent=True)
        session.install("-e", ".", *lower_bounds)
        session.run("python", "-P", "tests/bare.py", env={"PATH": session.bin})
    session.install("-e", ".[test]", *lower_bounds)
    session.env.update(PATH=session.bin, STEPWELL_PORTABLE="1", STEPWELL_PURE_PYTHON="1")
    run_tests(session, "tests")


@nox.session
def sanitizers(session: nox.Session) -> None:
    """The C builds with no warning, and passes its tests with every access to memory checked."""
    session.install("-e", ".[test]", "setuptools>=77")
    checks = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    flags = {"CFLAGS": f"-O1 -g -Wall -Wextra -Werror {checks}", "LDFLAGS": checks}
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        build = ("build", "--build-base", folder, "--build-lib", f"{folder}/lib")
        session.run("python", "setup.py", "--quiet", *build, env=flags)
        assert len([*Path(folder, "lib").rglob("*.so")]) == len([*Path("src").rglob("*.c")])
        session.env.update(
            PYTHONPATH=f"{folder}/lib",
            PYTHONMALLOC="malloc",
            LD_PRELOAD=runtime,
            ASAN_OPTIONS="detect_leaks=0",  # Python frees little at exit. A test watches for leaks.
        )
        run_tests(session, "tests/native", "tests/pool/test_waking.py")


@nox.session(venv_backend="micromamba", python=NEWEST_PYTHON)
def newest(session: nox.Session) -> None:
    """The light suite on the newest Python, which comes from conda-forge."""
    session.install("--upgrade", "--upgrade-strategy=eager", "-e", ".[test]")
    run_tests(session, "tests")


@nox.session(
    venv_backend="micromamba", python="3.14", venv_params=["python-freethreading"], default=False
)
def free_threaded(session: nox.Session) -> None:
    """An interpreter with no GIL, for `python -m benchmarks threads`."""
    session.install("-e", ".", "psutil")
    session.run("python", "-m", "benchmarks", "threads", *session.posargs)


@nox.session
def package(session: nox.Session) -> None:
    """The wheel, the sdist and the repository each install afresh elsewhere, and play episodes.

    So does the sdist with no compiler.
    """
    session.install("build")
    checkout = Path.cwd()
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "build", "--outdir", "dist", str(checkout), silent=True)
        (wheel,), (sdist,) = Path("dist").glob("*.whl"), Path("dist").glob("*.tar.gz")
        assert "stepwell/py.typed" in zipfile.ZipFile(wheel).namelist()
        installs = [
            (wheel, "cc"),
            (sdist, "cc"),
            (f"git+{checkout.as_uri()}", "cc"),
            (sdist, "false"),
        ]
        for number, (source, compiler) in enumerate(installs):
            scripts = Path(folder, f"venv{number}", "bin")
            session.run("python", "-m", "venv", str(scripts.parent))
            install = (scripts / "pip", "install", "--quiet", source)
            session.run(*install, external=True, env={"CC": compiler})
            job = ("run", "CartPole-v1", "--episodes", "1000", "--json")
            output = session.run(scripts / "stepwell", *job, external=True, silent=True)
            assert json.loads(output)["episodes"] == 1000
            ask = "import stepwell; print(stepwell.Pool('CartPole-v1', 1).stats().native)"
            native = session.run(scripts / "python", "-c", ask, external=True, silent=True)
            assert native == f"{compiler == 'cc'}\n"
