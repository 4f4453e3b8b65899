"""Runs one of Gymnasium's tasks as a kernel. The model and the spaces are Gymnasium's own."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from gymnasium.envs.mujoco.mujoco_env import expand_model_path

from stepwell import kernels
from stepwell._engines.compiled.mujoco.catalogue import TASKS
from stepwell._engines.compiled.mujoco.options import camera_of, complete_options, gymnasium_class
from stepwell._engines.compiled.mujoco.physics import digest_of
from stepwell._engines.compiled.mujoco.simulator import MujocoSimulator
from stepwell._errors import UsageError
from stepwell._transport.messages import Description

# The spaces and the metadata follow from these.
_FIXED = ("frame_skip", "include_", "exclude_", "dt")


class TaskSimulator(MujocoSimulator):
    def __init__(
        self, name: str, options: Mapping[str, Any], compiled: bool, count: int, threads: int = 1
    ) -> None:
        self._name, self._options, task = name, options, TASKS[name]
        arguments = {key: value for key, value in options.items() if key != "max_episode_steps"}
        original = gymnasium_class(name)(**arguments)
        model, self._metadata = original.model, original.metadata
        camera = camera_of(name, options)
        params = {
            key: float(value) if type(value) is int and key != "frame_skip" else value
            for key, value in arguments.items()
            if key not in ("xml_file", "render_mode", "main_body", *camera)
        }
        params |= {key: np.array(each, float) for key, each in params.items() if np.ndim(each)}
        params |= {body: model.body(body).id for body in task.bodies}
        if "main_body" in options:
            params["main_body"] = model.body(options["main_body"]).id
        env = kernels.Env(
            task.reset,
            task.step,
            observation_space=original.observation_space,
            action_space=original.action_space,
            max_episode_steps=options["max_episode_steps"],
            params=params,
            info={key: self._blank(key, model) for key in task.reset_infos + task.step_infos},
            step_seconds=task.step_seconds,
            compiled=compiled,
            mujoco=original.fullpath,
        )
        super().__init__(env, count, threads, original.render_mode, camera, model)
        self.reset_infos = {key: self.reset_infos[key] for key in task.reset_infos}

    def _blank(self, key: str, model: Any) -> Any:
        """A value of the type that Gymnasium reports under this key."""
        if key.startswith("tendon_"):
            return np.zeros(model.ntendon)
        if key == "reward_ctrl" and TASKS[self._name].has_float32_control_cost:
            return np.float32(0)
        return 0 if self._name == "InvertedPendulum-v5" else 0.0

    def describe(self) -> Description:
        described = super().describe()
        spaces = described.observation_space, described.action_space
        return Description(*spaces, self.render_mode, self._metadata | described.metadata)

    def check_option(self, name: str, value: Any) -> Any:
        if str(name).startswith(_FIXED):
            raise UsageError(f"{name!r} cannot be set once the env is built. Use env_kwargs.")
        return super().check_option(name, value)

    def get(self, row: int, name: str) -> Any:
        if name == "dt":
            return super().get(row, "opt.timestep") * self._options["frame_skip"]
        return super().get(row, name)

    @cached_property
    def _identity(self) -> str:
        """Say which task this is. Gymnasium's own model has no digest, so it may be upgraded."""
        options, defaults = self._options, complete_options(self._name, {}, self._name)
        changed = {key: repr(options[key]) for key in defaults if options[key] != defaults[key]}
        if changed.pop("xml_file", None) is None:
            return self._describe_with(changed)
        usual = mujoco.MjModel.from_xml_path(expand_model_path(defaults["xml_file"]))
        digest, file = digest_of(self.model), Path(options["xml_file"]).name
        content = {} if digest == digest_of(usual) else {"model": digest}
        lines = [self._describe_with(changed | content)]
        if file != defaults["xml_file"]:  # The first release's snapshots have only the file's name.
            lines.append(self._describe_with(changed | {"xml_file": repr(file)}))
        return "\n".join(lines)

    def _describe_with(self, changed: Mapping[str, str]) -> str:
        sizes = f"{self.model.nbody} bodies, {self.model.nq} coordinates"
        listed = sorted(f"{key}={value}" for key, value in changed.items())
        return ", ".join([f"stepwell/{self._name}", sizes, *listed])
