"""The checks that need environments of their own, because the libraries' pins conflict."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import nox
import uv

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "stepwell"
NEWEST_PYTHON = "3.15"
TORCH = "torch==2.13.0"  # Pinned, because a newer one can mean gigabytes of CUDA.
FOOTBALL_PACKAGES = [
    *("build-essential", "cmake", "libegl1-mesa-dev", "libgl1-mesa-dev"),
    *(f"libsdl2{part}-dev" for part in ("", "-gfx", "-image", "-ttf")),
    *(f"libboost-{part}-dev" for part in ("filesystem", "python", "system", "thread")),
]
NO_WARNINGS = "-Wall -Wextra -Werror"
# By Zig's name for each: uv's name for it, and how its binaries begin.
CROSS_TARGETS = {
    "aarch64-linux-gnu": ("aarch64-manylinux_2_28", rb"\x7fELF.{14}\xb7\x00"),
    "aarch64-macos.11.0": ("aarch64-apple-darwin", rb"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"),
}
WINE_PACKAGES = ["gcc-mingw-w64-x86-64-win32", "wine", "wine64"]
WINDOWS_PYTHON = "3.11"  # MuJoCo for newer ones calls a function that Debian 12's Wine lacks.
TYPER_FOR_WINE = "typer<0.29"  # Newer ones import pydantic-core, which needs a DLL that Wine lacks.
ENGINE_TESTS_ON_WINDOWS = [
    "test_mujoco.py::test_whole_episodes[Hopper-v5]",
    "test_mujoco_models.py::test_an_error_of_mujocos_fails_its_env_alone",
    "test_classic.py::test_random_episodes[CartPole-v1]",
    "test_classic.py::test_a_large_pool_is_the_same_on_one_thread_and_on_several",
    "test_atari.py::test_200_steps[Boxing]",
    "test_atari.py::test_a_seeded_reset_gives_the_state_of_a_new_load[True]",
]

nox.options.envdir = str(CACHE / "nox")
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"


def install(session: nox.Session, *arguments: str | Path) -> None:
    """With uv, which sees at once that nothing is missing, and builds the C once for all."""
    command = uv.find_uv_bin(), "pip", "install", "--quiet", "--compile-bytecode"
    session.run_install(*command, "--python", f"{session.bin}/python", *arguments, external=True)


def install_program(session: nox.Session, folder: Path, *arguments: str) -> None:
    """From conda-forge, unless an earlier run has finished doing so."""
    create = "micromamba", "create", "--quiet", "--yes", "--channel=conda-forge", "--prefix", folder
    if not (folder / "installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        if session.run_install(*create, *arguments, external=True):
            (folder / "installed").touch()


def install_torch(session: nox.Session) -> None:
    """With pip, whose configuration can point to a build without CUDA."""
    session.install(TORCH)


def install_system_packages(session: nox.Session, packages: list[str]) -> None:
    """With Debian's tools, and only if one is missing."""
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ", *packages]
    states = subprocess.run(query, capture_output=True, text=True).stdout.split()
    if states != ["installed"] * len(packages):
        as_root = ["sudo"] if os.geteuid() else []
        apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        session.run_install(*apt, "update", external=True)
        session.run_install(*apt, "install", "--no-install-recommends", *packages, external=True)


def build_requirements() -> list[str]:
    return nox.project.load_toml("pyproject.toml")["build-system"]["requires"]


def lower_bounds() -> list[str]:
    core = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    return [requirement.replace(">=", "==") for requirement in core]


def build_extensions(session: nox.Session, folder: str, **flags: str) -> list[Path]:
    """Build the package into `folder`/lib. `setup.py` goes on where a file fails; this does not."""
    build = ("build", "--build-base", folder, "--build-lib", f"{folder}/lib")
    if not session.run("python", "setup.py", "--quiet", *build, env=flags):
        session.skip("only installing")
    extensions = [*Path(folder, "lib").rglob("*.so")]
    assert len(extensions) == len([*Path("src").rglob("*.c")])
    return extensions


def run_tests(session: nox.Session, *arguments: str) -> None:
    """`nox -s NAME -- COMMAND...` runs that command in the environment instead."""
    session.run(
        *(session.posargs or ["pytest", "--durations=10", "-m", "slow or not slow", *arguments])
    )


@nox.session
def package(session: nox.Session) -> None:
    """A manylinux wheel, the sdist and the repository each install afresh, and play episodes.

    So does the sdist with no compiler.
    """
    install(session, "auditwheel", "build", "mypy", "patchelf", "pip>=25", "uv")
    if not session.run("python", "--version", silent=True):
        session.skip("only installing")
    checkout = Path.cwd()
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        build = "python", "-m", "build", "--installer=uv", "--outdir=dist", checkout
        session.run(*build, silent=True)
        session.run("auditwheel", "repair", *Path("dist").glob("*.whl"), silent=True)
        (wheel,) = Path("wheelhouse").glob("*manylinux*.whl")
        (sdist,) = Path("dist").glob("*.tar.gz")
        files = zipfile.ZipFile(wheel).namelist()
        assert "stepwell/py.typed" in files
        assert sum(file.endswith(".so") for file in files) == len([*checkout.glob("src/**/*.c")])
        installs = [
            (wheel, "false", True),
            (sdist, "cc", True),
            (f"git+{checkout.as_uri()}", "cc", True),
            (sdist, "false", False),
        ]
        for number, (source, compiler, is_native) in enumerate(installs):
            scripts = Path(folder, f"venv{number}", "bin")
            session.run("python", "-m", "venv", "--without-pip", scripts.parent)
            pip = "pip", "--python", scripts / "python", "install", "--quiet", "--no-compile"
            session.run(*pip, source, env={"CC": compiler}, silent=True)
            job = ("run", "CartPole-v1", "--episodes", "1000", "--json")
            output = session.run(scripts / "stepwell", *job, external=True, silent=True)
            assert json.loads(output)["episodes"] == 1000
            ask = "import stepwell; print(stepwell.Pool('CartPole-v1', 1).stats().native)"
            native = session.run(scripts / "python", "-c", ask, external=True, silent=True)
            assert native == f"{is_native}\n"
        program = checkout / "tests/typed/program.py"  # A user's, checked against the wheel.
        session.run("mypy", "--strict", "--python-executable", "venv0/bin/python", program)


@nox.session(venv_backend="uv")
def hosting(session: nox.Session) -> None:
    """The GitHub Actions workflow is sound, and cibuildwheel plans a wheel for each system."""
    programs = Path(session.virtualenv.location, "programs")
    install_program(session, programs, "actionlint")
    install(session, "cibuildwheel")
    if not session.run(programs / "bin/actionlint", external=True):
        session.skip("only installing")
    wanted = {
        "linux": {"manylinux_x86_64", "manylinux_aarch64"},
        "macos": {"macosx_arm64"},
        "windows": {"win_amd64"},
    }
    for system, tags in wanted.items():
        plan = "cibuildwheel", "--print-build-identifiers", f"--platform={system}"
        assert {f"cp311-{tag}" for tag in tags} <= {*session.run(*plan, silent=True).split()}


@nox.session(venv_backend="uv")
def cross(session: nox.Session) -> None:
    """The C compiles and links for Linux and macOS on arm64, with no warning. None of it runs.

    It sees each system's headers of the C library and of NumPy, and this Python's own.
    """
    install(session, *build_requirements(), "ziglang")
    home = Path(session.virtualenv.location)
    for target, (platform, _) in CROSS_TARGETS.items():
        install(session, "--target", home / target, f"--python-platform={platform}", "numpy")
    for target, (_, header) in CROSS_TARGETS.items():
        compiler = f"python -m ziglang cc -target {target}"
        flags = {
            "CC": compiler,
            "LDSHARED": f"{compiler} -shared -undefined dynamic_lookup",
            "CFLAGS": f"-O2 {NO_WARNINGS} -I{home / target}/numpy/_core/include",
        }
        with tempfile.TemporaryDirectory() as folder:
            for extension in build_extensions(session, folder, **flags):
                assert re.match(header, extension.read_bytes(), re.DOTALL)


@nox.session(venv_backend="uv")
def windows(session: nox.Session) -> None:
    """Windows' Python under Wine: the README's command, the light suite and compiled envs.

    `nox -s windows -- ARGUMENT...` gives those to pytest, and runs nothing else.
    """
    python, wheels = CACHE / "windows/python", CACHE / "windows/wheels"
    install_for_windows(session, python, wheels)
    build_for_windows(session, python)
    with wine(session, python) as run:
        if not session.posargs:
            run_first_command(session, run, wheels)
        engines = ["-n0", *(f"integration/engines/{test}" for test in ENGINE_TESTS_ON_WINDOWS)]
        for arguments in [session.posargs] if session.posargs else [engines, ["tests"]]:
            pytest = "python", "-m", "pytest", "--durations=10", "-rfEs", *arguments
            run(*pytest, env={"PYTHONPATH": on_windows(Path("src"), Path())})


def install_for_windows(session: nox.Session, python: Path, wheels: Path) -> None:
    """A Python with all that the tests need, and the wheels that an install of stepwell needs."""
    install_system_packages(session, WINE_PACKAGES)
    install_program(session, python, "--platform=win-64", f"python={WINDOWS_PYTHON}", "ucrt")
    version, binary = f"--python-version={WINDOWS_PYTHON}", "--only-binary=:all:"
    target = "--python-platform=x86_64-pc-windows-msvc", version, binary
    extras = "-r", "pyproject.toml", "--extra=test", "--extra=mujoco", "--extra=atari"
    site = "--target", python / "Lib/site-packages"
    install(session, *target, *site, *extras, TYPER_FOR_WINE, "opencv-python-headless")
    # pip would choose the dependencies for this system, so uv lists them.
    install(session, "pip")
    listed, limits = wheels.with_suffix(".txt"), wheels.with_suffix(".limits")
    limits.parent.mkdir(parents=True, exist_ok=True)
    limits.write_text(TYPER_FOR_WINE)
    resolve = uv.find_uv_bin(), "pip", "compile", "--quiet", *target, "--constraints", limits
    session.run_install(*resolve, "--output-file", listed, "pyproject.toml", external=True)
    download = "pip", "download", "-qq", "--no-deps", "--platform=win_amd64", version, binary
    session.run_install(*download, "--dest", wheels, "-r", listed, *build_requirements())


def build_for_windows(session: nox.Session, python: Path) -> None:
    """In place, and as strict C11, because MSVC knows none of GCC's extensions."""
    flags = f"-shared -O2 -std=c11 -ffp-contract=off -pedantic -Wvla {NO_WARNINGS} -DMS_WIN64 -Isrc"
    headers = python / "include", python / "Lib/site-packages/numpy/_core/include"
    compiler = "x86_64-w64-mingw32-gcc", *flags.split(), *(f"-isystem{each}" for each in headers)
    libraries = python / f"python{WINDOWS_PYTHON.replace('.', '')}.dll", "-lws2_32"
    for source in sorted(Path("src").rglob("*.c")):
        files = source, *libraries, "-o", source.with_suffix(".pyd")
        if not session.run(*compiler, *files, external=True, log=False):
            session.skip("only installing")


def on_windows(*paths: Path) -> str:
    return ";".join(f"Z:{path.resolve()}".replace("/", "\\") for path in paths)


@contextlib.contextmanager
def wine(session: nox.Session, python: Path) -> Iterator[Callable[..., str]]:
    """Gives a function like `session.run`, for a new Windows whose processes all end afterwards."""

    def run(*command: str, **options: object) -> str:
        # Python under Wine cannot use a terminal or a file as a standard stream, but only a pipe.
        piped = "bash", "-c", 'wine "$@" </dev/null > >(cat) 2>&1', "wine"
        return session.run(*piped, *command, external=True, **options)

    no_downloads = "mscoree,mshtml=;winemenubuilder.exe=d"
    with tempfile.TemporaryDirectory() as prefix:
        session.env.update(WINEPREFIX=prefix, WINEDEBUG="-all", WINEDLLOVERRIDES=no_downloads)
        session.env.update(LC_ALL="C.UTF-8", DISPLAY=None, PYTHONDONTWRITEBYTECODE=None)
        try:
            run("winecfg", "-v", "win10")
            session.run("wineserver", "--wait", external=True)  # It reads the next lines anew.
            session.env.update(
                # No debugger waits after a crash, and Python has Microsoft's C runtime. The mount
                # manager is asked at each look at a file, which doubles the time of an import.
                WINEDLLOVERRIDES=f"{no_downloads};winedbg.exe=d;ucrtbase=n,b;mountmgr.sys=d",
                WINEPATH=on_windows(python, python / "Library/bin"),
                PYTHONPYCACHEPREFIX=on_windows(python / "bytecode"),
            )
            yield run
        finally:
            for order in ("--kill", "--wait"):
                session.run("wineserver", order, external=True, success_codes=[0, 1])


def run_first_command(session: nox.Session, run: Callable[..., str], wheels: Path) -> None:
    """As the README has it, in a copy of the repository with an awkward name, with no compiler."""
    command = re.search(r".*Scripts\\stepwell run.*", Path("README.md").read_text())[0]
    files = subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0")[:-1]
    offline = {name: None for name in os.environ if name.startswith("PIP_")}
    offline |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": on_windows(wheels), "PIP_COMPILE": "0"}
    with tempfile.TemporaryDirectory(prefix="мои опыты 実験 ") as folder:
        for file in files:
            Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, Path(folder, file))
        with session.chdir(folder):
            output = run("cmd", "/c", command, env=offline, silent=True)
        assert re.search(r"1,?000 episodes", output), output
        assert not [*Path(folder, ".venv/Lib/site-packages/stepwell").rglob("*.pyd")]


@nox.session(venv_backend="uv")
def bare(session: nox.Session) -> None:
    """A program at the core's lower bounds, with no other library and no command at hand."""
    install(session, "-e", ".", *lower_bounds())
    session.run("python", "-P", "tests/bare.py", env={"PATH": session.bin})


@nox.session
def sanitizers(session: nox.Session) -> None:
    """The C builds with no warning, and passes its tests with every access to memory checked."""
    install(session, "-e", ".[test]", "setuptools>=77")
    checks = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        build_extensions(session, folder, CFLAGS=f"-O1 -g {NO_WARNINGS} {checks}", LDFLAGS=checks)
        session.run("python", "-m", "compileall", "-q", f"{folder}/lib")  # Before it gets slow.
        session.env.update(
            PYTHONPATH=f"{folder}/lib",
            PYTHONMALLOC="malloc",
            LD_PRELOAD=runtime,
            ASAN_OPTIONS="detect_leaks=0",  # Python frees little at exit. A test watches for leaks.
        )
        run_tests(session, "tests/native", "tests/pool/test_waking.py", "-n", "2")
        session.env["STEPWELL_PORTABLE"] = "1"  # With the C, as on macOS.
        run_tests(
            session, "tests/native/test_both_paths.py", "tests/pool/test_waking.py", "-n", "2"
        )


@nox.session
def libraries(session: nox.Session) -> None:
    """The newest Gymnasium, with the engines, trainers and multi-agent libraries."""
    install_torch(session)
    install(
        session,
        "-e",
        ".[test,fast,mujoco,atari,minari,parquet,plot]",
        *("dm-env", "dm-tree", "absl-py"),
        "box2d",
        "envpool",
        "hydra-core",
        "jax",
        "joblib",
        "minigrid",
        "mo-gymnasium",
        "mpe2",
        "opencv-python-headless",
        "pandas",
        "pettingzoo",
        "rlcard",
        "pygame-ce",
        "pyglet",
        "stable-baselines3",
        "supersuit",
        "tianshou>=2.1",
        "torchrl",
        *("scipy", "lz4", "pycryptodome", "GPUtil"),  # For the AI Economist, whose pins are stale.
    )
    install(session, "--no-deps", "ai-economist==1.7.1")
    elsewhere = [f"--ignore=integration/{name}" for name in ("kaggle", "llm", "ray")]
    run_tests(session, "integration", *elsewhere, "-n", "2")


@nox.session
def kaggle(session: nox.Session) -> None:
    """Kaggle's games, on the Gymnasium that they pin, three releases of old Gym, and text envs."""
    for_lux = [] if shutil.which("node") else ["nodejs"]
    install_system_packages(session, FOOTBALL_PACKAGES + for_lux)
    install(session, "-e", ".[test,kaggle]")
    # gfootball is installed without its dependencies, whose pins are stale.
    install(session, "gym==0.25.2", "absl-py", "opencv-python-headless", "scipy", "six")
    # OpenEnv is installed without its web interface, which is large and slow to import.
    install(session, "gem-llm", "textarena", "fastapi", "fastmcp<4", "uvicorn")
    install(session, "--no-deps", "openenv")
    install(session, "wheel", "setuptools<70")
    wheels = CACHE / "wheels"
    if not any(wheels.glob("gfootball-2.10.2-cp{}{}-*.whl".format(*sys.version_info))):
        build = ("pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", str(wheels))
        quicker = {"CMAKE_TOOLCHAIN_FILE": str(Path(".ci/football.cmake").resolve())}
        session.run_install(*build, "gfootball==2.10.2", env=quicker)
    install(session, "--no-deps", "--no-index", "--find-links", str(wheels), "gfootball==2.10.2")
    other_gyms = {release: CACHE / f"gym-{release}" for release in ("0.17.3", "0.26.2")}
    for release, folder in other_gyms.items():
        if not folder.exists():
            install(session, "--no-deps", "--target", str(folder), f"gym=={release}")
    run_tests(session, "integration/kaggle", "-n", "2")
    for folder in () if session.posargs else other_gyms.values():
        session.run(
            "pytest", "-n0", "integration/kaggle/test_real_gym.py", env={"PYTHONPATH": str(folder)}
        )


@nox.session
def llm(session: nox.Session) -> None:
    """Tools and graders under TRL, SkyRL-gym and math-verify."""
    install_torch(session)
    install(session, "-e", ".[test]", "math-verify", "skyrl-gym", "trl", "jmespath")
    run_tests(session, "integration/llm", "-n", "0")


@nox.session
def ray(session: nox.Session) -> None:
    """Ray and RLlib, on the Gymnasium that they pin."""
    install_system_packages(session, ["iproute2", "openssl"])  # For the test on three hosts.
    install_torch(session)
    install(session, "-e", ".[test,ray]", "ray[rllib]", "gymnasium[mujoco]", "joblib")
    run_tests(session, "integration/ray", "-n", "0")


@nox.session
def oldest(session: nox.Session) -> None:
    """The light suite at the core's lower bounds, on the portable path and without the C.

    Nothing but this environment is on the PATH.
    """
    install(session, "-e", ".[test]", *lower_bounds())
    session.env.update(PATH=session.bin, STEPWELL_PORTABLE="1", STEPWELL_PURE_PYTHON="1")
    run_tests(session, "tests")


@nox.session(venv_backend="micromamba", python=NEWEST_PYTHON)
def newest(session: nox.Session) -> None:
    """The newest Python, which comes from conda-forge, with the C.

    The light suite takes the portable path, as on macOS. The slow tests take Linux's own, on
    which the README's command runs the light suite.
    """
    install(session, "--upgrade", "-e", ".[test]")
    run_tests(session, "tests", "-m", "slow")
    if not session.posargs:
        session.run("pytest", "--durations=10", env={"STEPWELL_PORTABLE": "1"})


@nox.session(venv_backend="micromamba", python="3.12", default=False)
def engines(session: nox.Session) -> None:
    """A Python that EnvPool's newest releases support, for `python -m benchmarks engines`."""
    install(session, "-e", ".[fast,mujoco,atari]", "envpool")
    session.run(*session.posargs or ["python", "-m", "benchmarks", "engines"])
