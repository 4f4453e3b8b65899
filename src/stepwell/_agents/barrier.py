"""When one world steps or resets, and which agent is owed what. No I/O, clocks or locks.

Seats call `act`, `vote` and `take`. After any of those, and after any change of the seating,
`advance` says what the world is to do now; `arrive`, `interrupt` or `fail` brings the result.

An agent, as its seat sees it, is in one place at most:

    asked --- it is due, or ends ---> ready --- take ---> idle --- act ---> asked
      ^                                 '------ take ---> nowhere, if that row was its last
      '--- a vote, from anywhere

It can have no second reply before the first is taken: the world needs its action to step, and its
seat's vote to reset. So a seat never misses a step, and nothing needs a queue.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple, TypeAlias

Slots: TypeAlias = Set[int]  # Agents, by their number in the world.


class Reply(IntEnum):
    FIRST = 0
    STEP = 1
    END_THEN_FIRST = 2
    CUT_THEN_FIRST = 3
    END = 4  # From here on, the agent takes no action.
    CUT = 5
    NOTHING = 6  # The episode is over and the agent never appeared. This makes no row.
    ERROR = 7


_THEN_FIRST = {None: Reply.FIRST, Reply.END: Reply.END_THEN_FIRST, Reply.CUT: Reply.CUT_THEN_FIRST}
_STEP, _END = Reply.STEP, Reply.END  # Looking a member up on its enum costs as much as a call.


class Vote(NamedTuple):
    seed: int | None = None
    options: Any = None


class Restart(NamedTuple):
    vote: Vote
    last_rows: Slots  # Agents whose last row is held back, and must outlive the reset.


class Go(Enum):
    STEP = auto()


@dataclass
class Seating:
    """What all worlds share. Roles go by their number."""

    agents: Sequence[frozenset[int]]
    autoreset: bool
    taken: set[int] = field(default_factory=set)
    with_fallback: set[int] = field(default_factory=set)

    def stand_ins(self) -> set[int]:
        return self.with_fallback - self.taken

    def agents_of(self, roles: Any) -> set[int]:
        return {agent for role in roles for agent in self.agents[role]}


class Barrier:
    def __init__(self, seating: Seating) -> None:
        self._seating = seating
        self._roles = range(len(seating.agents))
        self._everyone = frozenset(seating.agents_of(self._roles))

        self.tick = 0  # Counts the steps and resets that were begun.
        self.seed: int | None = None  # Of the latest reset.
        self.running = False
        self.over = True
        self.replayable = False  # A fault cut the latest episode while every seat was in it.
        self.wanted: set[int] = set()  # Due, and still without an action.
        self._playing: set[int] = set()
        self._ended: set[int] = set()
        self._votes: dict[int, Vote] = {}
        self._quitters: set[int] = set()

        self.asked: set[int] = set()
        self.ready: dict[int, Reply] = {}
        self.idle: set[int] = set()
        self.failed: set[int] = set()
        self._renewing: set[int] = set()  # Their latest request came with autoreset.
        # Last rows that wait until their agents are due again: this episode's, and older ones.
        self._ending: dict[int, Reply] = {}
        self._held: dict[int, Reply] = {}

    # The seats' moves

    def act(self, agents: Slots, autoreset: bool) -> None:
        """`agents` are idle, or wanted of a fallback."""
        self.wanted -= agents
        self._ask(agents, autoreset)

    def vote(self, role: int, vote: Vote, autoreset: bool) -> None:
        """Replace every request of the role with a reset. Actions that it has sent stand."""
        self._votes[role] = vote
        self._drop(self._seating.agents[role])
        self._ask(self._seating.agents[role], autoreset)

    def quit(self, role: int) -> None:
        """Send no more actions. Like a vote it can end this episode, but it begins no other."""
        self._quitters.add(role)
        self.idle -= self._seating.agents[role]

    def take(self, agents: Slots) -> None:
        for agent in agents:
            reply = self.ready.pop(agent)
            if reply < _END:
                self.idle.add(agent)
            elif reply is Reply.ERROR:
                self.failed.add(agent)

    def set_autoreset(self, agents: Slots, autoreset: bool) -> None:
        if autoreset:
            self._renewing |= agents
        else:
            self._renewing -= agents

    def _ask(self, agents: Slots, autoreset: bool) -> None:
        self.idle -= agents
        self.asked |= agents
        self.set_autoreset(agents, autoreset)
        if self.ready:
            for agent in self.ready.keys() & agents:
                del self.ready[agent]

    def _drop(self, agents: Slots) -> None:
        for place in (self.asked, self.idle, self.failed):
            place -= agents
        for replies in (self.ready, self._ending, self._held):
            for agent in replies.keys() & agents:
                del replies[agent]

    # What follows from them

    def advance(self) -> Go | Restart | None:
        if self.running:
            return None
        if not self.over and not self.wanted:
            self._begin()
            return Go.STEP
        if not (self._votes or self._quitters or self._ended):
            return None
        if self.wanted and self._nobody_can_go_on():
            self._cut()
        if self._seating.taken and not self._missing_votes():
            return self._restart()
        return None

    def needs(self) -> set[int]:
        """The roles without whose action or vote nothing happens here."""
        if self.running:
            return set()
        if self.over:
            return self._missing_votes()
        agents, withdrawn = self._seating.agents, self._withdrawn()
        return {r for r in self._roles if self.wanted & agents[r] and r not in withdrawn}

    def is_done_with(self, agents: Slots) -> bool:
        return all(agents.isdisjoint(place) for place in (self.asked, self.ready, self.idle))

    def _withdrawn(self) -> set[int]:
        return self._quitters.union(self._votes)

    def _nobody_can_go_on(self) -> bool:
        blocked = self.wanted & self._seating.agents_of(self._withdrawn())
        return bool(blocked) and self.needs() <= self._seating.stand_ins()

    def _missing_votes(self) -> set[int]:
        between_episodes = self._ended & self.asked
        silent = {r for r in self._roles if not self._seating.agents[r] <= between_episodes}
        return silent - self._votes.keys() - self._seating.stand_ins()

    def _begin(self) -> None:
        self.running = True
        self.tick += 1

    def _restart(self) -> Restart:
        votes = [vote for _, vote in sorted(self._votes.items())]
        seed = next((vote.seed for vote in votes if vote.seed is not None), None)
        options = next((vote.options for vote in votes if vote.options is not None), None)
        unasked = self._everyone - self.asked  # Those of a fallback, which agreed by itself.
        self._drop(unasked)
        self._ask(unasked, self._seating.autoreset)
        last_rows = set(self._ending)
        self._held |= self._ending
        for each in (self._ending, self._votes, self._quitters, self._playing, self._ended):
            each.clear()
        self.wanted, self.over, self.replayable, self.seed = set(), False, False, seed
        self._begin()
        return Restart(Vote(seed, options), last_rows)

    # The world's answers

    def arrive(self, due: Slots, ended: Slots, over: bool) -> None:
        """`ended` holds all who have ended in this episode."""
        self.running, self.over, self.wanted = False, over, set(due)
        if ended:
            self._end(ended - self._ended, Reply.END)
        told = due & self._listening()
        self.asked -= told
        self.ready |= dict.fromkeys(told, _STEP)
        if not due <= self._playing:
            for agent in told - self._playing:
                self.ready[agent] = _THEN_FIRST[self._held.pop(agent, None)]
            self._playing |= due

    def interrupt(self) -> None:
        """The step was lost to a fault, and the env will be built again."""
        self.replayable, self.running = self._has_every_seat(), False
        self._cut()

    def fail(self) -> set[int]:
        """The request raised. Return the agents whose reply is that error."""
        self.replayable = self._has_every_seat()
        listening, victims = self._listening(), set[int]()
        for agents in self._seating.agents:
            if listening & agents - self._ended:
                victims |= listening & agents
        self._drop(victims)
        self.ready |= dict.fromkeys(victims, Reply.ERROR)
        self.running, self.over, self.wanted = False, True, set()
        self._ended |= self._everyone
        return victims

    def _has_every_seat(self) -> bool:
        in_it = self._listening() - self._ended
        return all(in_it & self._seating.agents[role] for role in self._seating.taken)

    def _listening(self) -> set[int]:
        """The agents whose request is about this episode, and not the next."""
        return self.asked - self._seating.agents_of(self._votes) if self._votes else self.asked

    def _cut(self) -> None:
        # A fallback's agents may be due. Whoever takes that role must find them ended too.
        unplayed = self.wanted - self._seating.agents_of(self._withdrawn())
        self._ask(unplayed, self._seating.autoreset)
        self.over, self.wanted = True, set()
        self._end(self._everyone - self._ended, Reply.CUT)

    def _end(self, agents: Slots, how: Reply) -> None:
        for agent in agents & self._listening():
            if agent not in self._renewing:
                self.asked.remove(agent)
                self.ready[agent] = how if agent in self._playing else Reply.NOTHING
            elif agent in self._playing:
                self._ending[agent] = how
        self._ended |= agents
