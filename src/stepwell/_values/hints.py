"""The annotations of results whose type follows from how they were asked for.

In a union with `Any`, a type checker finds misuse of the other member, and yet does not make each
program test for a case that its own arguments rule out.
"""

from typing import Any, TypeAlias

NoneIfUnasked: TypeAlias = Any  # Such as the task of an episode that was played without tasks.
Reward: TypeAlias = float | Any  # An array where rewards have several objectives.
