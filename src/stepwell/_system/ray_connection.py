"""Whether this process is connected to a Ray cluster, and how its workers join the same one."""

import json
import os
import sys

from stepwell._system import processes

_forked_from_a_member = False


def is_connected() -> bool:
    """Never imports Ray. A forked child seems to be connected, but Ray's calls hang there."""
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return is_initialized is not None and not _forked_from_a_member and bool(is_initialized())


def _note_fork() -> None:
    global _forked_from_a_member
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    # Not `is_initialized`, which takes a lock that a thread of the parent may have held.
    _forked_from_a_member = getattr(worker, "connected", False)


processes.after_fork(_note_fork)


def joining_variables(argv: list[str]) -> dict[str, str]:
    """With these, a child's first Ray call joins this cluster. Without, it starts another."""
    if not is_connected():
        return {}
    context = sys.modules["ray"].get_runtime_context()
    # The child is a job of its own, whose tasks have to import what this job's tasks can.
    runtime_env = dict(context.runtime_env)
    script_folder = os.path.dirname(os.path.realpath(argv[0])) if argv and argv[0] else None
    if script_folder and script_folder in sys.path and "working_dir" not in runtime_env:
        variables = dict(runtime_env.get("env_vars", {}))
        inherited = variables.get("PYTHONPATH", "${PYTHONPATH}")
        variables["PYTHONPATH"] = os.pathsep.join([script_folder, inherited])
        runtime_env["env_vars"] = variables
    return {
        "RAY_ADDRESS": context.gcs_address,
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": runtime_env}),
    }
