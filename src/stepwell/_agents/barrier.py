"""Decides when one world steps or resets, and which agent gets which reply. No I/O or locks.

Seats call `act`, `vote` and `take`. After any of those, and after any change of the seating,
`advance` says what the world is to do now; `arrive`, `interrupt` or `fail` brings the result.

An agent, as its seat sees it, is in one place at most:

    asked --- it is due, or ends ---> ready --- take ---> idle --- act ---> asked
      ^                                 '------ take ---> nowhere, if that row was its last
      '--- a vote, from anywhere

It can have no second reply before the first is taken: the world needs its action to step, and its
seat's vote to reset. So a seat never misses a step.
"""

from collections.abc import Container, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple, TypeAlias

from stepwell._envs.internals import Spoiled

Slots: TypeAlias = Set[int]  # Agents, by their number in the world.

ABSENT_AFTER = 10  # An agent that has not been due for so many episodes is not waited for.


class ReplyKind(IntEnum):
    FIRST = 0
    STEP = 1
    END_THEN_FIRST = 2
    CUT_THEN_FIRST = 3
    END = 4  # From here on, the agent takes no action.
    CUT = 5
    END_WITHOUT_MOVE = 6  # The agent took part, but was never due. This is its only row.
    CUT_WITHOUT_MOVE = 7
    NOTHING = 8  # The agent took no part. This makes no row.
    ERROR = 9


CUTS = frozenset({ReplyKind.CUT, ReplyKind.CUT_THEN_FIRST, ReplyKind.CUT_WITHOUT_MOVE})
_WITHOUT_MOVE = {
    ReplyKind.END: ReplyKind.END_WITHOUT_MOVE,
    ReplyKind.CUT: ReplyKind.CUT_WITHOUT_MOVE,
}
_NOBODY: Slots = frozenset()
# Looking a member up on its enum costs as much as a call.
_STEP, _END = ReplyKind.STEP, ReplyKind.END


class Ends(Enum):
    """When an agent gets its last row. Until then the env can pay it more, or bring it back."""

    AT_ONCE = auto()
    WITH_THE_EPISODE = auto()  # For collectors.
    WHEN_DUE_AGAIN = auto()  # With autoreset.

    @classmethod
    def of(cls, autoreset: bool) -> "Ends":
        return cls.WHEN_DUE_AGAIN if autoreset else cls.AT_ONCE


class Lineup(NamedTuple):
    """Which agents are due, and which have ended, after a step or a reset."""

    due: Slots
    ended: Slots = frozenset()
    unmoved: Slots = frozenset()  # They have been paid or shown an end, but have not been due.
    paid_late: Slots = frozenset()  # This step paid them after their end.


class Vote(NamedTuple):
    seed: int | None = None
    options: Any = None
    after: Set[object] = frozenset()  # The episode is spoiled if any of these rollouts still runs.


@dataclass
class LastRow:
    """An agent's last row of an earlier episode. `record` is what the world showed of it."""

    reply: ReplyKind
    record: Any = None


class Restart(NamedTuple):
    vote: Vote
    last_rows: Mapping[int, LastRow]  # Their records must be copied before the reset.


class Go(Enum):
    STEP = auto()


@dataclass
class Seating:
    """What all worlds share. Roles go by their number."""

    names: Sequence[str]
    agents: Sequence[frozenset[int]]
    ends: Ends  # For the agents of fallbacks.
    taken: set[int] = field(default_factory=set)
    with_fallback: set[int] = field(default_factory=set)
    rollouts: dict[object, Container[int]] = field(default_factory=dict)  # Under way, and where.

    def played_by_fallbacks(self) -> set[int]:
        return self.with_fallback - self.taken

    def agents_of(self, roles: Iterable[int]) -> set[int]:
        return {agent for role in roles for agent in self.agents[role]}


class Barrier:
    def __init__(self, seating: Seating) -> None:
        self._seating = seating
        self._roles = range(len(seating.agents))
        self._everyone = frozenset(seating.agents_of(self._roles))

        self.tick = 0  # Counts the steps, resets and restores that were begun.
        self.seed: int | None = None  # Of the latest reset.
        self.running = False
        self.over = True
        self.spoiled: Spoiled | None = None
        self.is_restored = False  # The episode came from a snapshot.
        self._due = _NOBODY
        self.wanted: set[int] = set()  # Due, and still without an action.
        self._moved: set[int] = set()  # Those that have been due in this episode.
        self._unmoved = _NOBODY
        self._ended: set[int] = set()
        self._votes: dict[int, Vote] = {}
        self._quitters: set[int] = set()
        self.missed: dict[int, int] = {}  # For how many episodes in a row an agent was not due.

        self.asked: set[int] = set()
        self.ready: dict[int, ReplyKind] = {}
        self.idle: set[int] = set()
        self.failed: set[int] = set()
        self._ends = {how: set[int]() for how in Ends}  # By each agent's latest request.
        self._told: set[int] = set()  # They have had their last reply of this episode.
        self._ending: dict[int, ReplyKind] = {}  # This episode's last replies that are held back.
        self.held: dict[int, list[LastRow]] = {}  # Those of earlier episodes, the oldest first.
        # The agents that have yet to make their first move, with the last row that is shown then.
        self.beginning: dict[int, LastRow | None] = {}

    # The seats' moves

    def act(self, agents: Slots, ends: Ends) -> bool:
        """Take the actions of agents that are idle, or wanted of a fallback.

        An agent with more last rows to hear of gets the next one instead, and is asked again.
        Return whether that has happened.
        """
        self._ask(agents, ends)
        again = self.held.keys() & agents if self.held else None
        if self.beginning:
            for agent in self.beginning.keys() & agents:
                del self.beginning[agent]
        self.wanted -= agents - again if again else agents
        for agent in again or ():
            self._begin_with(agent, self._next_held(agent))
        return bool(again)

    def vote(self, role: int, vote: Vote, ends: Ends) -> None:
        """Replace every request of the role with a reset. Actions that it has sent stand."""
        self._votes[role] = vote
        self._drop(self._seating.agents[role])
        self._ask(self._seating.agents[role], ends)

    def quit(self, role: int) -> None:
        """Send no more actions. Like a vote it can end this episode, but it begins no other."""
        self._quitters.add(role)
        self.idle -= self._seating.agents[role]

    def take(self, agents: Slots) -> None:
        for agent in agents:
            reply = self.ready.pop(agent)
            if reply < _END:
                self.idle.add(agent)
            elif reply is ReplyKind.ERROR:
                self.failed.add(agent)

    def set_ends(self, agents: Slots, ends: Ends) -> None:
        if not agents <= self._ends[ends]:
            for others in self._ends.values():
                others -= agents
            self._ends[ends] |= agents

    def _ask(self, agents: Slots, ends: Ends) -> None:
        self.idle -= agents
        self.asked |= agents
        self.set_ends(agents, ends)
        if self.ready:
            for agent in self.ready.keys() & agents:
                del self.ready[agent]

    def _drop(self, agents: Slots) -> None:
        for place in (self.asked, self.idle, self.failed):
            place -= agents
        for by_agent in (self.ready, self._ending, self.held, self.missed):
            for agent in by_agent.keys() & agents:
                del by_agent[agent]
        self.beginning |= dict.fromkeys(self.beginning.keys() & agents)

    # What follows from them

    def advance(self) -> Go | Restart | None:
        if self.running:
            return None
        if not self.over and not self.wanted:
            self._run()
            return Go.STEP
        if not (self._votes or self._quitters or self.over):
            return None
        if self.wanted and (blocking := self._blocking_roles()):
            if not self._quitters:
                self.spoiled = self.spoiled or Spoiled("reset", self._seating.names[min(blocking)])
            self._cut()
        if self._seating.taken and not self._missing_votes():
            return self._restart()
        return None

    def needs(self) -> set[int]:
        """Return the roles without whose action or vote nothing happens here."""
        if self.running:
            return set()
        if self.over:
            return self._missing_votes()
        agents, withdrawn = self._seating.agents, self._withdrawn()
        return {r for r in self._roles if self.wanted & agents[r] and r not in withdrawn}

    def is_done_with(self, agents: Slots) -> bool:
        return all(agents.isdisjoint(place) for place in (self.asked, self.ready, self.idle))

    def with_errors(self) -> list[int]:
        return [agent for agent, reply in self.ready.items() if reply is ReplyKind.ERROR]

    def given(self) -> Slots:
        """Return the agents whose actions are in, and wait for the step."""
        return _NOBODY if self.over else self._due - self.wanted

    def episodes_without(self, agents: Slots) -> int:
        """Count the latest episodes in which none of these agents was due."""
        if not agents.isdisjoint(self._moved):
            return 0
        return min(self.missed.get(agent, 0) for agent in agents)

    def _withdrawn(self) -> set[int]:
        return self._quitters.union(self._votes)

    def _blocking_roles(self) -> list[int]:
        """Return the roles that are due and will not act, once no other seat has an action left."""
        blocking = [role for role in self._withdrawn() if self.wanted & self._seating.agents[role]]
        return blocking if blocking and self.needs() <= self._seating.played_by_fallbacks() else []

    def _missing_votes(self) -> set[int]:
        # With autoreset a seat votes by itself, but not while the env could still pay its agents.
        agreeing = self._ended & self.asked if self.over else set()
        silent = {r for r in self._roles if not self._seating.agents[r] <= agreeing}
        return silent - self._votes.keys() - self._seating.played_by_fallbacks()

    def _run(self) -> None:
        self.running = True
        self.tick += 1

    def _restart(self) -> Restart:
        votes = [vote for _, vote in sorted(self._votes.items())]
        seed = next((vote.seed for vote in votes if vote.seed is not None), None)
        options = next((vote.options for vote in votes if vote.options is not None), None)
        unasked = self._everyone - self.asked  # Those of a fallback, which agreed by itself.
        self._drop(unasked)
        self._ask(unasked, self._seating.ends)
        last_rows = {a: LastRow(how) for a, how in self._ending.items() if how < ReplyKind.NOTHING}
        for agent, row in last_rows.items():
            self.held.setdefault(agent, []).append(row)
        absent = self._listening() - self._moved
        self.missed = {agent: self.missed.get(agent, 0) + 1 for agent in absent}
        self._begin_episode(seed)
        if any(not vote.after.isdisjoint(self._seating.rollouts) for vote in votes):
            self.spoiled = Spoiled("rollout")
        return Restart(Vote(seed, options), last_rows)

    def _begin_episode(self, seed: int | None) -> None:
        self._votes, self._ending, self.beginning = {}, {}, {}
        self._quitters, self._moved, self._unmoved = set(), set(), set()
        self.wanted, self._ended, self._told = set(), set(), set()
        self.over, self.spoiled, self.seed, self.is_restored = False, None, seed, False
        self._run()

    # The world's answers

    def arrive(self, lineup: Lineup, over: bool) -> Slots:
        """Return the seated agents that were paid or brought back after their last reply."""
        due, ended, self._unmoved, paid_late = lineup
        self.running, self.over, self._due, self.wanted = False, over, due, set(due)
        too_late = _NOBODY
        if ended or self._ended:
            back = self._ended - ended
            if too_late := self._told & (back | paid_late):
                self._ask(self._told & back, Ends.AT_ONCE)
                self._told -= back
                too_late &= self._seating.agents_of(self._seating.taken)
            self._ended -= back
            for agent in back:
                self._ending.pop(agent, None)
            for agent in paid_late & self._unmoved & self._ending.keys():
                self._ending[agent] = ReplyKind.END_WITHOUT_MOVE
            self._end(ended - self._ended, ReplyKind.END)
        told = due & self._listening()
        self.asked -= told
        self.ready |= dict.fromkeys(told, _STEP)
        if not due <= self._moved:
            self.beginning |= dict.fromkeys(due - self._moved)
            for agent in told - self._moved:
                # An episode with no move is told in reply to an action, as every other end is.
                follows_a_move = agent in self.held and self.held[agent][0].reply <= ReplyKind.CUT
                self._begin_with(agent, self._next_held(agent) if follows_a_move else None)
            self._moved |= due
        return too_late

    def interrupt(self) -> None:
        """Cut the episode, since its step was lost to a fault and the env will be built again."""
        self.spoiled, self.running = Spoiled("fault"), False
        self._cut()

    def fail(self) -> set[int]:
        """Note that the request raised. Return the agents whose reply is that error."""
        listening, victims = self._listening(), set[int]()
        concerned = listening - (self._ended - self._ends[Ends.WITH_THE_EPISODE])
        for agents in self._seating.agents:
            if concerned & agents:
                victims |= listening & agents
        self._drop(victims)
        self.ready |= dict.fromkeys(victims, ReplyKind.ERROR)
        self.running, self.over, self.wanted, self.spoiled = False, True, set(), Spoiled("fault")
        self._ended |= self._everyone
        return victims

    def _listening(self) -> set[int]:
        """Return the agents whose request is about this episode, and not the next."""
        return self.asked - self._seating.agents_of(self._votes) if self._votes else self.asked

    def _next_held(self, agent: int) -> LastRow:
        rows = self.held[agent]
        if len(rows) == 1:
            del self.held[agent]
        return rows.pop(0)

    def _begin_with(self, agent: int, last: LastRow | None) -> None:
        """Give the agent its first row, which may end an earlier episode too."""
        self.asked.discard(agent)
        self.beginning[agent] = last
        self.ready[agent] = ReplyKind.FIRST
        if last is not None:
            self.ready[agent] = (
                ReplyKind.CUT_THEN_FIRST if last.reply in CUTS else ReplyKind.END_THEN_FIRST
            )

    def _cut(self) -> None:
        # A fallback's agents may be due. Whoever takes that role must find them ended too.
        unplayed = self.wanted - self._seating.agents_of(self._withdrawn())
        self._ask(unplayed, self._seating.ends)
        self.over, self.wanted = True, set()
        self._end(self._everyone - self._ended, ReplyKind.CUT)

    def _end(self, agents: Slots, how: ReplyKind) -> None:
        """Note these agents' last replies, and give out those whose time has come."""
        self._ended |= agents
        for agent in agents & self._listening():
            without_move = _WITHOUT_MOVE[how] if agent in self._unmoved else ReplyKind.NOTHING
            self._ending[agent] = how if agent in self._moved else without_move
        for agent in self._ending.keys() - self._ends[Ends.WHEN_DUE_AGAIN]:
            if self.over or agent in self._ends[Ends.AT_ONCE]:
                self.asked.remove(agent)
                self.ready[agent] = self._ending.pop(agent)
                self._told.add(agent)

    # Snapshots

    def save(self) -> dict[str, Any]:
        """Return, in plain values, what a world at rest owes its agents. The keys are stored."""
        untaken = {a: how for a, how in self.ready.items() if _END <= how < ReplyKind.ERROR}
        beginning = {a: [row] if row else [] for a, row in self.beginning.items()}
        return {
            "seed": self.seed,
            "over": self.over,
            "wanted": sorted(self.wanted),
            "moved": sorted(self._moved),
            "ended": sorted(self._ended),
            "ending": {agent: how.name for agent, how in (self._ending | untaken).items()},
            "beginning": _plain(beginning),
            "held": _plain(self.held),
        }

    def begin_restore(self, ends: Sequence[Ends]) -> None:
        """Replace every request with one for the restored world. `ends` is by role."""
        self._drop(self._everyone)
        for agents, own in zip(self._seating.agents, ends, strict=True):
            self._ask(agents, own)
        self._begin_episode(None)

    def load(self, saved: Mapping[str, Any], lineup: Lineup) -> None:
        """Take up a saved state, once the world is restored. Due agents get their rows again."""
        self.running, self.over, self.seed = False, saved["over"], saved["seed"]
        self.wanted, self._moved = set(saved["wanted"]), set(saved["moved"])
        self._due, self._unmoved, self._ended = lineup.due, lineup.unmoved, set(saved["ended"])
        self.is_restored, listening = True, set(self._listening())
        self.held = {a: rows for a, rows in _last_rows(saved["held"]).items() if a in listening}
        beginning = _last_rows(saved["beginning"])
        self.beginning = dict.fromkeys(self.wanted & beginning.keys())
        for agent in self.wanted & listening:
            self.asked.remove(agent)
            self.ready[agent] = _STEP
            if agent in beginning:
                self._begin_with(agent, next(iter(beginning[agent]), None))
        self._told = self._ended - saved["ending"].keys()
        for agent in self._ended & listening:
            self._ending[agent] = ReplyKind[saved["ending"].get(agent, "NOTHING")]
        self._end(set(), ReplyKind.END)


def _plain(rows: Mapping[int, list[LastRow]]) -> dict[int, list[tuple[str, Any]]]:
    return {agent: [(row.reply.name, row.record) for row in own] for agent, own in rows.items()}


def _last_rows(plain: Mapping[int, list[tuple[str, Any]]]) -> dict[int, list[LastRow]]:
    return {
        a: [LastRow(ReplyKind[name], record) for name, record in own] for a, own in plain.items()
    }
