"""A block of simulations of one task. The model, spaces and defaults are Gymnasium's own."""

import inspect
from collections.abc import Mapping
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium.envs.registration import load_env_creator
from mujoco.batch import Batch, SimulationError

from stepwell._engines.block import InfoColumns, Simulator
from stepwell._engines.mujoco.tasks import TASKS
from stepwell._engines.options import like_default, positive, refuse_unknown
from stepwell._errors import UsageError
from stepwell._transport.board import Index
from stepwell._transport.messages import Description
from stepwell._transport.spaces import Array

_VELOCITY_KEYS = ("x_velocity", "y_velocity")


def complete_options(task: str, given: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Check the keyword arguments of a task, and add Gymnasium's defaults for the rest."""
    options = {
        name: parameter.default
        for name, parameter in inspect.signature(_gymnasium_class(task)).parameters.items()
        if parameter.default is not parameter.empty and name != "default_camera_config"
    }
    options["max_episode_steps"] = gymnasium.spec(task).max_episode_steps
    refuse_unknown(given, options, what)
    return options | {name: _checked(name, value, options[name]) for name, value in given.items()}


def _checked(name: str, value: Any, default: Any) -> Any:
    if name in ("xml_file", "main_body"):  # Only the model can tell whether these exist.
        return str(value) if name == "xml_file" else value
    if name in ("frame_skip", "max_episode_steps"):
        return positive(name, value)
    if not isinstance(default, tuple):
        return like_default(name, value, default if isinstance(default, bool) else 0.0)
    if np.shape(value) != (2,):
        raise UsageError(f"{name} must be a pair (low, high), not {value!r:.80}.")
    return tuple(like_default(name, bound, 0.0) for bound in value)


def _gymnasium_class(task: str) -> Any:
    return load_env_creator(str(gymnasium.spec(task).entry_point))


class MujocoSimulator(Simulator):
    def __init__(self, task: str, options: Mapping[str, Any], count: int) -> None:
        super().__init__()
        arguments = dict(options)
        self._limit = arguments.pop("max_episode_steps")
        with closing(_gymnasium_class(task)(**arguments)) as original:
            self._model, self._dt, self._frame_skip = (
                original.model,
                original.dt,
                original.frame_skip,
            )
            metadata = {**original.metadata, "render_modes": []}
            spaces = original.observation_space, original.action_space
        self._description = Description(*spaces, None, metadata)
        self._task = TASKS[task][0](self._model, SimpleNamespace(**arguments))

        # One thread: the pool's workers are what spreads the envs over the cores.
        self._batch = Batch(self._model, count, 1, persistent=self._task.needs_contact_forces)
        names = ("qpos", "qvel", "ctrl", *self._task.derived_fields)
        self._fields = {name: self._batch.bind(name) for name in names}
        self._scratch = None
        if self._task.needs_contact_forces:
            self._fields["cfrc_ext"] = np.zeros((count, self._model.nbody, 6))
            self._scratch = mujoco.MjData(self._model)
        self._all = SimpleNamespace(**self._fields)
        self._places = np.zeros((count, self._task.plane_axes))  # Before the next step.
        self._lengths = np.zeros(count, np.int64)
        self._generators: dict[int, np.random.Generator] = {}

    def describe(self) -> Description:
        return self._description

    def reset(
        self, rows: Array, seeds: Mapping[int, int], options: dict[str, Any] | None
    ) -> InfoColumns:
        refuse_unknown(options or (), (), "options of a MuJoCo env's reset")
        sims, generators = self._all, self._generators
        self._batch.reset(rows, stage=0)
        for row in rows.tolist():
            if row in seeds or row not in generators:
                generators[row] = np.random.default_rng(seeds.get(row))
            sims.qpos[row], sims.qvel[row] = self._task.draw_start(generators[row])
        self._batch.forward(rows)
        if self._scratch is not None:
            sims.cfrc_ext[rows] = 0
        self._lengths[rows] = 0
        sims = self._select(rows)
        if (places := self._task.locate(sims)) is not None:
            self._places[rows] = places
        return self._observe(rows, sims)

    def step(self, rows: Array, autoreset: bool) -> InfoColumns:
        board, task = self.board, self._task
        whole = len(rows) == len(self._lengths)
        index: Index = slice(None) if whole else rows
        self._all.ctrl[index] = actions = board.actions[0][index]
        self._simulate(None if whole else rows)
        if self._scratch is not None:
            self._measure_contacts(rows, self._scratch)

        sims = self._select(index)
        infos = self._observe(index, sims)
        if (places := task.locate(sims)) is not None:
            velocities = (places - self._places[index]).T / self._dt
            self._places[index] = places
            infos.update(zip(_VELOCITY_KEYS, velocities, strict=False))
        terms, board.terminated[index] = task.score(sims, actions, infos.get("x_velocity"))
        board.rewards[index] = sum(terms.values(), np.float64(task.constant_reward))
        self._lengths[index] = lengths = self._lengths[index] + 1
        board.truncated[index] = lengths >= self._limit
        return infos | terms

    def _simulate(self, rows: Array | None) -> None:
        try:
            self._batch.step(rows, self._frame_skip)
        except SimulationError as error:  # The other simulations have made their step.
            self.failures |= dict.fromkeys(error.ids.tolist(), error)

    def _measure_contacts(self, rows: Array, scratch: Any) -> None:
        """A step leaves `cfrc_ext` out, and a batch has no call for it."""
        measured, forces = scratch.cfrc_ext, self._all.cfrc_ext
        for row in rows.tolist():
            self._batch.get_data(row, scratch)
            mujoco.mj_rnePostConstraint(self._model, scratch)
            forces[row] = measured

    def _select(self, index: Index) -> SimpleNamespace:
        if isinstance(index, slice):
            return self._all
        return SimpleNamespace(**{name: field[index] for name, field in self._fields.items()})

    def _observe(self, index: Index, sims: SimpleNamespace) -> dict[str, Array]:
        self.board.now.arrays[0][index] = np.concatenate(self._task.observe(sims), axis=1)
        return self._task.report(sims)
