"""All that the caller's C uses of the pool's Python objects."""

import zlib

import numpy as np

from stepwell._backends.process_link import ProcessLink
from stepwell._batch import Batch, Finals
from stepwell._pool.hot_path import HotPath
from stepwell._pool.oldest import CALLS_PER_BACKLOG, SHORTEST_BACKLOG
from stepwell._pool.replay.recovery import Recovery
from stepwell._pool.rows import Rows, Scope
from stepwell._pool.supervisor import Supervisor
from stepwell._pool.waiting import Wait, Waiters
from stepwell._transport.parts import BoardParts
from stepwell._values.infos import Blobs, Infos

# The attributes that the C reads at each call, as ATTRIBUTES in state.h lists them.
_SLOTS = {
    "supervisor": (Supervisor, ["refusal", "next_patrol"]),
    "waiters": (Waiters, ["news", "listener", "epoll", "epoll_descriptor"]),
    "link": (ProcessLink, ["outbox", "pipe", "slot"]),
    "scope": (Scope, ["all", "closed"]),
    "rows": (Rows, ["ids", "numbers", "index", "backlog"]),
    "wait": (Wait, ["rows", "owner", "wanted", "news", "deadline", "until"]),
}


class Parts(BoardParts):
    """The C keeps these objects, so their owners change them in place and never replace them.

    What does get replaced is given as the descriptor of its slot, which the C reads at each call.
    """

    def __init__(self, general: HotPath) -> None:
        super().__init__(general.board, general.alarm)
        self.general_post, self.general_wait = general.post, general.wait
        self.general_take, self.general_close = general.take, general.close
        self.layout, self.seconds_waited = general.layout, general.seconds_waited
        self.as_arrays = [check.as_array for check in general.checker.checks]
        self.bounds = [check.bounds for check in general.checker.checks]

        self.supervisor = supervisor = general.supervisor
        lock = supervisor.critical.lock
        self.acquire, self.release = lock.acquire, lock.release
        self.links, self.backlogged = supervisor.links, supervisor.backlogged
        self.starts, self.quotas = supervisor.blocks.edges, np.zeros(self.workers, np.int64)
        self.waiters = waiters = supervisor.waiters
        self.sleepers, self.bell = waiters.sleepers, waiters.bell.read_descriptor

        ledger = general.ledger
        self.numbers, self.lost, self.errors = ledger.numbers, ledger.lost, ledger.errors
        self.strikes, self.cut, self.options = ledger.strikes, ledger.cut, ledger.options
        self.next_seeds = ledger.next_seeds
        self.states, self.ops, self.tickets = ledger.states, ledger.ops, ledger.tickets
        self.owners, self.seeds = ledger.owners, ledger.seeds
        self.returns, self.lengths = ledger.returns, ledger.lengths
        self.final_returns, self.final_lengths = ledger.final_returns, ledger.final_lengths
        self.steps, self.episodes = ledger.steps, ledger.episodes
        self.shortest_backlog, self.calls_per_backlog = SHORTEST_BACKLOG, CALLS_PER_BACKLOG

        dispatch = general.dispatch
        self.notices = dispatch.notices
        self.last_good = dispatch.last_good.arrays if dispatch.last_good else []
        self.has_journal = dispatch.recovery is not None
        if isinstance(recovery := dispatch.recovery, Recovery):
            journal = recovery.journal
            self.pages, self.counts, self.crc32 = journal.pages, journal.counts, zlib.crc32
            self.unseeded, self.aside = journal.unseeded, recovery.aside

        self.Rows, self.Batch, self.Finals = Rows, Batch, Finals
        self.Infos, self.Blobs = Infos, Blobs
        for prefix, (kind, names) in _SLOTS.items():
            vars(self).update({f"{prefix}_{name}": getattr(kind, name) for name in names})
