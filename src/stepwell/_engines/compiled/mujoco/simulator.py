"""A block of instances of a `kernels.Env` that has a MuJoCo model."""

import os
from collections.abc import Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from stepwell import kernels
from stepwell._engines.compiled.kernel.columns import Group, shared
from stepwell._engines.compiled.kernel.reading import attributes_named
from stepwell._engines.compiled.kernel.simulator import KernelSimulator
from stepwell._engines.compiled.mujoco import state
from stepwell._engines.compiled.mujoco.physics import (
    Physics,
    can_vary,
    digest_of,
    has_hidden_state,
    model_value,
)
from stepwell._engines.compiled.options import like_array
from stepwell._errors import UsageError, did_you_mean
from stepwell._state.snapshot import Uncopyable
from stepwell._transport.messages import Description
from stepwell._values.spaces import Array

_FRAME_SIZE = 480  # Gymnasium's default.


class MujocoSimulator(KernelSimulator):
    """`camera` has Gymnasium's keyword arguments for rendering."""

    is_specialised = False

    def __init__(
        self,
        env: kernels.Env,
        count: int,
        threads: int = 1,
        render_mode: str | None = None,
        camera: Mapping[str, Any] | None = None,
        model: Any = None,
    ) -> None:
        self.model = model = model or mujoco.MjModel.from_xml_path(os.fspath(env.mujoco or ""))
        super().__init__(env, count, threads, render_mode)
        self._camera = {"width": _FRAME_SIZE, "height": _FRAME_SIZE, **(camera or {})}
        self._physics = physics = Physics(model, count, attributes_named(env.reset, env.step))
        self._is_copyable = not has_hidden_state(model)
        self._draws = bool(render_mode) and env.render is None
        # A frame shows much of what MuJoCo derives, and a plugin may keep anything in the data.
        own = self._draws or bool(model.nplugin) or not self._is_copyable
        datas = [mujoco.MjData(model) for _ in range(count if own else threads)]
        self._plain = state.PlainCalls(physics, datas)
        members = {**self.state.members, "model": physics.model_group()}
        data = physics.data_columns() | {"mj_contacts": np.zeros(count, np.intp)}
        self._compiled = None
        if self.is_compiled:
            from stepwell._engines.compiled.mujoco.calls import CompiledCalls

            self._compiled = calls = CompiledCalls(physics, datas, own=own)
            members |= {"mj_function": shared(calls.function, count)}
            members |= {"mj_table": calls.table_address}
            data |= {"mj_contacts": calls.contacts, "mj_contact_count": calls.contact_count}
        else:
            data["mj_calls"] = np.full(count, self._plain, object)
        members["data"] = Group("state.data", data, state.Data)
        self.state = Group("state", members, state.State)
        self.prepare, self.clear = state.forget_contacts, state.reset_data

    def describe(self) -> Description:
        described = super().describe()
        modes = described.metadata["render_modes"] or ["rgb_array"]
        spaces = described.observation_space, described.action_space
        return Description(*spaces, self.render_mode, {"render_modes": modes})

    def exception(self, row: int, error: Any) -> Exception:
        of_mujoco = self._compiled.take_error(row) if self._compiled else None
        return of_mujoco or super().exception(row, error)

    def _is_own(self, name: str) -> bool:
        """Whether it is the kernel's name, and not MuJoCo's."""
        env = self.definition
        return name == "state" or any(
            name in (fields or ()) for fields in (env.params, env.reset_options, env.state)
        )

    def check_option(self, name: str, value: Any) -> Any:
        if self._is_own(name):
            return super().check_option(name, value)
        present = model_value(self.model, name) if isinstance(name, str) else None
        if present is None and name not in self._physics.in_state:
            raise UsageError(self._no_field(str(name)))
        if present is None or not can_vary(name, present):
            raise UsageError(
                f"{name!r} cannot be set on a compiled MuJoCo env. The model's physical "
                "quantities can, such as 'body_mass' and 'opt.gravity'. For its structure, "
                "use another model file."
            )
        return like_array(name, value, present)

    def column(self, name: str) -> Array:
        if self._is_own(name):
            return super().column(name)
        if name not in self._physics.varied:
            self._physics.vary(name)
            if self._compiled:
                self._compiled.follow_varied()
        return self._physics.varied[name]

    def get(self, row: int, name: str) -> Any:
        if self._is_own(name):
            return super().get(row, name)
        physics = self._physics
        columns = physics.in_state | physics.carried | physics.varied
        value = columns[name][row] if name in columns else model_value(self.model, name)
        if value is None:
            raise AttributeError(self._no_field(name))
        return value.copy() if value.ndim else value.item()

    def set(self, row: int, name: str, value: Any) -> None:
        if self._is_own(name):
            super().set(row, name, value)
        else:
            self.set_column(row, name, value)

    def _no_field(self, name: str) -> str:
        guess = did_you_mean(name, [*self.names(), *sorted(MODEL_FIELDS)], cutoff=0.75)
        return f"the env and MuJoCo's model have no numeric field {name!r}. {guess}".rstrip()

    def render(self, row: int) -> Any:
        if not self._draws:
            return super().render(row)
        renderer = self._renderer
        mujoco.mj_copyData(renderer.data, self._plain.model_of(row), self._plain.data_of(row))
        if renderer.viewer is not None:  # Another env of this thread may have drawn meanwhile.
            renderer.viewer.make_context_current()
        return renderer.render(self.render_mode)

    def state_to_draw(self, row: int) -> Any:
        """Return the state with a whole `MjModel` and `MjData`, as MuJoCo's renderer needs."""
        model, data = self._plain.model_of(row), self._data_to_draw
        self._physics.write_data(row, data)
        mujoco.mj_forward(model, data)
        self._physics.write_data(row, data)
        return SimpleNamespace(**super().get(row, "state"), model=model, data=data)

    @cached_property
    def _data_to_draw(self) -> Any:
        return mujoco.MjData(self.model)

    @cached_property
    def _renderer(self) -> Any:
        from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

        model, camera = self._plain.model_of(0), dict(self._camera)
        screen = model.vis.global_
        screen.offwidth = max(screen.offwidth, camera["width"])
        screen.offheight = max(screen.offheight, camera["height"])
        config = camera.pop("default_camera_config", None)
        return MujocoRenderer(model, self._data_to_draw, config, **camera)

    def identity(self) -> str:
        return self._identity

    @cached_property
    def _identity(self) -> str:
        return f"{super().identity()}, model {digest_of(self.model)}"

    def save(self, row: int) -> dict[str, Any]:
        if not self._is_copyable:
            raise Uncopyable("a compiled env whose model has sleep or IPC enabled cannot be copied")
        return super().save(row) | self._physics.save(row)

    def load(self, row: int, saved: Mapping[str, Any]) -> None:
        for name in saved:
            if name.startswith("model."):
                self._physics.vary(name.removeprefix("model."))
        if self._compiled:
            self._compiled.follow_varied()
        super().load(row, saved)
        self._physics.load(row, saved)
        if self._draws:  # A frame shows what is derived from the state.
            self._plain.run(mujoco.mj_forward, row, keep=False)

    def renew(self, row: int) -> None:
        super().renew(row)
        self._physics.load_model(row, {})

    def close(self) -> None:
        super().close()
        if "_renderer" in vars(self):
            self._renderer.close()
