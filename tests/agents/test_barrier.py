"""The barrier of one world, under every order in which seats can move."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stepwell._agents.barrier import Barrier, Ends, Go, Lineup, ReplyKind, Restart, Seating, Vote

AGENTS = [frozenset({0, 1}), frozenset({2}), frozenset({3})]
EVERYONE = frozenset({0, 1, 2, 3})
ROLES = st.sampled_from(range(len(AGENTS)))
SOME = st.frozensets(st.sampled_from(sorted(EVERYONE)))
ENDS = (ReplyKind.END, ReplyKind.CUT, ReplyKind.END_THEN_FIRST, ReplyKind.CUT_THEN_FIRST)
FIRSTS = (ReplyKind.FIRST, ReplyKind.END_THEN_FIRST, ReplyKind.CUT_THEN_FIRST)


class Table(RuleBasedStateMachine):
    """The model is the world's own view, and what each agent's learner has sent and seen."""

    @initialize(autoreset=st.booleans())
    def sit_down(self, autoreset):
        self.autoreset = autoreset
        self.seating = Seating("abc", AGENTS, Ends.of(autoreset), taken={0, 1, 2})
        self.barrier = Barrier(self.seating)
        self.running = None
        self.due, self.ended, self.sent = set(), set(), set()
        self.episode = 0
        self.voted = set()
        self.owed = set()  # Agents with a request that has had no reply.
        self.in_episode = {}  # The episode of each agent that has had a first row, and no last.
        for role in range(len(AGENTS)):
            self.vote(role)

    def advance(self):
        move = self.barrier.advance()
        if move is None:
            return
        assert self.running is None, "a world was given two requests at once"
        if move is Go.STEP:
            assert self.due, "a world was stepped twice"
            assert self.sent == self.due, "a world stepped without an action"
        else:
            assert isinstance(move, Restart)
            for role in set(range(len(AGENTS))) - self.voted - self.seating.played_by_fallbacks():
                assert self.autoreset, "a world was reset without a vote"
                assert AGENTS[role] <= self.owed or role not in self.seating.taken
            for role in self.seating.played_by_fallbacks():
                self.forget(AGENTS[role])
            self.episode, self.ended, self.voted = self.episode + 1, set(), set()
            self.owed = set(EVERYONE)
        self.running, self.due, self.sent = move, set(), set()

    def forget(self, agents):
        for agent in agents:
            self.in_episode[agent] = None  # Nothing is known of what a fallback has seen.

    @precondition(lambda self: self.running is not None)
    @rule(due=SOME, dying=SOME)
    def answer(self, due, dying):
        if self.running is Go.STEP:
            self.ended |= dying
        self.due = set(due - self.ended or sorted(EVERYONE - self.ended)[:1])
        self.running = None
        self.barrier.arrive(Lineup(self.due, frozenset(self.ended)), not self.due)
        for role, agents in enumerate(AGENTS):
            if role not in self.voted:
                assert self.due & agents <= self.barrier.ready.keys(), "a seat missed a step"
        self.advance()

    @precondition(lambda self: self.running is not None)
    @rule(restarts=st.booleans())
    def fail(self, restarts):
        was_step, self.running = self.running is Go.STEP, None
        self.barrier.interrupt() if restarts and was_step else self.barrier.fail()
        self.advance()

    @rule(role=ROLES)
    def receive(self, role):
        if role not in self.seating.taken:
            return
        agents = AGENTS[role] & self.barrier.ready.keys()
        for agent in agents:
            reply, episode = self.barrier.ready[agent], self.in_episode.get(agent, "none")
            assert agent in self.owed, "a seat got two replies to one request"
            if episode is not None and reply is not ReplyKind.ERROR:
                if reply is ReplyKind.STEP:
                    assert episode == self.episode, "a seat missed the end of an episode"
                else:
                    assert (episode != "none") == (reply in ENDS), "an end was lost or repeated"
            if reply in FIRSTS or reply is ReplyKind.STEP:
                self.in_episode[agent] = self.episode
            else:
                self.in_episode.pop(agent, None)
        self.owed -= agents
        self.barrier.take(agents)

    @rule(role=ROLES, agents=SOME | st.just(EVERYONE))
    def send(self, role, agents):
        if role in self.seating.taken:
            acting = agents & AGENTS[role] & self.barrier.idle
        elif role in self.seating.played_by_fallbacks() & self.barrier.needs():
            acting = AGENTS[role] & self.barrier.wanted
            self.forget(acting)
        else:
            return
        assert acting <= self.due - self.sent, "an agent could act twice, or out of turn"
        self.sent |= acting
        self.owed |= acting
        self.barrier.act(acting, Ends.of(self.autoreset))
        self.advance()

    @rule(steps=st.lists(st.tuples(SOME, SOME), min_size=2, max_size=6))
    def play_on(self, steps):
        """Single moves at random would seldom get as far as the end of an episode."""
        for due, dying in steps:
            if self.running is not None:
                self.answer(due, dying)
            for role in range(len(AGENTS)):
                self.receive(role)
                self.send(role, EVERYONE)

    @rule(role=ROLES)
    def vote(self, role):
        if role in self.seating.taken:
            self.voted.add(role)
            self.owed |= AGENTS[role]
            for agent in AGENTS[role]:
                self.in_episode.pop(agent, None)
            self.barrier.vote(role, Vote(), Ends.of(self.autoreset))
            self.advance()

    @rule(role=ROLES, fallback=st.booleans())
    def leave_or_return(self, role, fallback):
        self.seating.taken ^= {role}
        (self.seating.with_fallback.add if fallback else self.seating.with_fallback.discard)(role)
        if role in self.seating.taken:
            self.owed |= AGENTS[role] & {*self.barrier.asked, *self.barrier.ready}
        elif fallback:
            self.forget(AGENTS[role])
        for unseated in self.seating.played_by_fallbacks():
            self.forget(AGENTS[unseated])
        self.advance()

    @invariant()
    def each_agent_is_in_one_place(self):
        barrier = self.barrier
        places = [barrier.asked, barrier.ready, barrier.idle, barrier.failed]
        assert sum(map(len, places)) == len(set().union(*places))

    @invariant()
    def somebody_can_move(self):
        """A world at rest names the roles that it needs, and each has a move of its own to make."""
        barrier = self.barrier
        if self.running is not None or not self.seating.taken:
            return
        assert barrier.needs(), "deadlock"
        for role in barrier.needs() & self.seating.taken:
            assert not AGENTS[role] <= barrier.asked, "a seat is needed, but can only wait"


TestTable = Table.TestCase
TestTable.settings = settings(max_examples=80, stateful_step_count=40)


def test_a_seat_whose_agents_have_ended_never_cuts_an_episode():
    barrier = Barrier(Seating("ab", [frozenset({0}), frozenset({1})], Ends.AT_ONCE, taken={0, 1}))
    for role in (0, 1):
        barrier.vote(role, Vote(), Ends.AT_ONCE)
    for due, ended in (({0, 1}, set()), ({0}, {1}), ({0}, {1})):
        assert barrier.advance() is not None
        barrier.arrive(Lineup(due, ended), False)
        barrier.take(set(barrier.ready))
        if ended:
            barrier.vote(1, Vote(), Ends.AT_ONCE)
        assert barrier.advance() is None
        barrier.act(due, Ends.AT_ONCE)
    assert barrier.advance() is Go.STEP
