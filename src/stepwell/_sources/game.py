"""The one interface behind which every kind of multi-agent env is played."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from gymnasium import Space

from stepwell._errors import UsageError

Agent: TypeAlias = Any  # The env's own name for it, which can be anything hashable.


class Turn(NamedTuple):
    """What a reset or a step brought. The dicts are by agent, and any agent may be missing."""

    due: Collection[Agent]  # Who acts next, unless it is flagged as ended too. It may come back.
    obs: Mapping[Agent, Any]
    infos: Mapping[Agent, Any]
    rewards: Mapping[Agent, Any] = {}
    terminated: Mapping[Agent, Any] = {}
    truncated: Mapping[Agent, Any] = {}
    over: bool = False  # Every agent that is not flagged as truncated has then terminated.
    # What agents that are not due have earned, where the env reports that only at their next turn.
    pending: Mapping[Agent, Any] = {}


class Game(ABC):
    """A multi-agent env. It answers None where the env does not declare its agents or spaces."""

    needs_isolation = False  # It is known to draw from the global generators.
    number_type: type | None = None  # Of bare numbers in observations, if not their own.

    def __init__(self, env: Any) -> None:
        self.env = env

    @property
    def real_env(self) -> Any:
        """What the user's factory made."""
        return self.env

    @abstractmethod
    def agents(self) -> Sequence[Agent] | None:
        """Return all agents that can ever appear."""

    def save(self) -> dict[str, Any]:
        """Return what this adapter remembers of the episode, for a snapshot."""
        return {}

    def load(self, env: Any, saved: dict[str, Any]) -> None:
        self.env = env

    def note_setting(self, name: str) -> None:  # noqa: B027
        """Called when `set_attr` has set this attribute of the env."""

    def refuse_unlisted(self, seen: Iterable[Agent]) -> None:
        """Raise if the env lists its agents, and has returned one that is not among them."""
        listed = self.agents()
        if listed is None or not (unlisted := [agent for agent in seen if agent not in listed]):
            return
        advice = "Have it list all that can ever appear, in possible_agents."
        if twins := [(a, b) for a in listed for b in unlisted if str(a) == str(b)]:
            a, b = (f"the {type(agent).__name__} {agent!r}" for agent in twins[0])
            advice = f"It lists {a} where it returns {b}: use one type for both."
        raise UsageError(
            f"the env returned the agents {unlisted}, but lists its agents as {list(listed)}. "
            + advice
        )

    @abstractmethod
    def observation_space(self, agent: Agent) -> Space[Any] | None: ...

    @abstractmethod
    def action_space(self, agent: Agent) -> Space[Any] | None: ...

    @abstractmethod
    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Turn: ...

    @abstractmethod
    def step(self, actions: dict[Agent, Any]) -> Turn:
        """Step with an action for each agent that is due."""
