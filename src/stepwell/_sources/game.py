"""The one interface behind which every kind of multi-agent env is played."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from gymnasium import Space

Agent: TypeAlias = Any  # The env's own name for it, which can be anything hashable.


class Outcome(NamedTuple):
    """What a reset or a step brought. The dicts are by agent, and any agent may be missing."""

    due: Collection[Agent]  # Who acts next, unless it is flagged as ended too.
    obs: Mapping[Agent, Any]
    infos: Mapping[Agent, Any]
    rewards: Mapping[Agent, Any] = {}
    terminated: Mapping[Agent, Any] = {}
    truncated: Mapping[Agent, Any] = {}
    over: bool = False  # Every agent that is not flagged as truncated has then terminated.


class Game(ABC):
    """A multi-agent env. It answers None where the env does not declare its agents or spaces."""

    uses_global_rng = False
    needs_isolation = False  # It is known to use them, where otherwise that is only a guess.
    number_type: type | None = None  # Of bare numbers in observations, if not their own.

    def __init__(self, env: Any) -> None:
        self.env = env

    @abstractmethod
    def agents(self) -> Sequence[Agent] | None:
        """All that can ever appear."""

    @abstractmethod
    def observation_space(self, agent: Agent) -> Space[Any] | None: ...

    @abstractmethod
    def action_space(self, agent: Agent) -> Space[Any] | None: ...

    @abstractmethod
    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Outcome: ...

    @abstractmethod
    def step(self, actions: dict[Agent, Any]) -> Outcome:
        """`actions` has one for each agent that is due."""
