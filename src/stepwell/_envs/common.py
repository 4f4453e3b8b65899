"""The public calls that pools, views and seats all make in the same way."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from stepwell._envs.base import Envs
from stepwell._envs.internals import Internals, internals
from stepwell._envs.single import SingleEnv
from stepwell._errors import UsageError
from stepwell._pool.calls import (
    Reading,
    call_method,
    function_of,
    get_attribute,
    set_attribute,
    warn_of_near_names,
)
from stepwell._pool.faults import JUST_RESET
from stepwell._pool.rows import Ids, check_ids
from stepwell._values.spaces import has_rows


class CommonCalls(Envs):
    _internals: Internals

    def call(
        self, method: str | Callable[..., Any], /, *args: Any, ids: Ids | None = None, **kwargs: Any
    ) -> list[Any]:
        function, what = function_of(method, args, kwargs)
        return self._internals.apply(function, ids, what)

    def get_attr(self, name: str, ids: Ids | None = None) -> list[Any]:
        return self._internals.apply(Reading(get_attribute, name), ids, f"get_attr({name!r})")

    def set_attr(self, name: str, values: Any, ids: Ids | None = None) -> None:
        count = self.num_envs if ids is None else len(check_ids(ids, self.num_envs))
        if not has_rows(values, count):
            raise UsageError(
                f"set_attr needs a list with one value for each of {count} envs, "
                f"but got {values!r:.80}. For one value, pass [value] * {count}."
            )
        setters = [partial(set_attribute, name, value) for value in values]
        warn_of_near_names(
            name, self._internals.apply(setters, ids, f"set_attr({name!r})", sets=name)
        )

    def render(self, ids: Ids | None = None) -> list[Any]:
        return self._internals.apply(Reading(call_method, "render", (), {}), ids, "render()")

    def env(self, i: int) -> gymnasium.Env[Any, Any]:
        view = self.view([i], autoreset=False)
        internals(view).set_advice(JUST_RESET)
        return SingleEnv(view)
