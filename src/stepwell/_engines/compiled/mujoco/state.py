"""The `state` that a MuJoCo kernel gets, as it is in plain Python. `methods` has it compiled.

Its fields whose names start with `mj_` are stepwell's own.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import mujoco

from stepwell._engines.compiled.kernel.columns import Row
from stepwell._engines.compiled.mujoco.physics import Physics

# A request is one of these, or a number of steps.
RESET, FORWARD, RNE_POST_CONSTRAINT = 0, -1, -2
FUNCTIONS = ("mj_resetData", "mj_forward", "mj_rnePostConstraint")  # By the request's negative.
NOT_COMPUTED = (
    "contacts do not last from one call of the kernel to the next. Call state.step() or "
    "state.forward() first, or keep what you need of them in a field of the state"
)


class Data(Row):
    @property
    def contact(self) -> Any:
        if not self.mj_contacts:
            raise RuntimeError(NOT_COMPUTED)
        return self.mj_calls.data_of(self.__row__).contact


class State(Row):
    def step(self, nstep: int = 1) -> None:
        if nstep > 0:
            self._call(lambda model, data: mujoco.mj_step(model, data, nstep))

    def forward(self) -> None:
        self._call(mujoco.mj_forward)

    def rne_post_constraint(self) -> None:
        if not self.data.mj_contacts:
            raise RuntimeError(NOT_COMPUTED)
        self._call(mujoco.mj_rnePostConstraint)

    def mj_reset(self) -> None:
        self._call(mujoco.mj_resetData)

    def _call(self, function: Callable[[Any, Any], None]) -> None:
        self.data.mj_calls.run(function, self.__row__)
        self.data.mj_contacts = 1


def forget_contacts(state: Any) -> None:
    state.data.mj_contacts = 0


def reset_data(state: Any) -> None:
    state.mj_reset()


class PlainCalls:
    """Calls MuJoCo through its bindings. `datas` has one `MjData` for each env, or one for all."""

    def __init__(self, physics: Physics, datas: list[Any]) -> None:
        self._physics, self._datas = physics, datas
        self._model: Any = None

    def data_of(self, row: int) -> Any:
        return self._datas[row % len(self._datas)]

    def model_of(self, row: int) -> Any:
        """Return the one model, with this env's values until another env's are asked for."""
        self._model = self._model or copy(self._physics.model)
        self._physics.write_model(row, self._model)
        return self._model

    def run(self, function: Callable[[Any, Any], None], row: int, *, keep: bool = True) -> None:
        model, data = self.model_of(row), self.data_of(row)
        self._physics.write_data(row, data)
        try:
            function(model, data)
        except mujoco.FatalError:
            mujoco.mj_resetData(model, data)  # The error has left its stack in use.
            raise
        if keep:
            self._physics.read_data(row, data)
