"""Sets up `_server.c`, which carries out the usual requests to a block without Python."""

from stepwell._engines.base import Server
from stepwell._engines.compiled.job import Job
from stepwell._engines.compiled.threads import CAN_SHARE
from stepwell._native import is_built
from stepwell._transport.parts import WriterParts
from stepwell._transport.row_writer import RowWriter


def native_server(job: Job | None, writer: RowWriter, needs_new_seed: set[int]) -> Server | None:
    """Return the server, or None without the C or for a job that is not compiled."""
    if not (CAN_SHARE and job and job.function and is_built("stepwell._engines.compiled._server")):
        return None
    from stepwell._engines.compiled import _server

    return _server.Server(_Parts(job, writer, needs_new_seed))


class _Parts(WriterParts):
    def __init__(self, job: Job, writer: RowWriter, needs_new_seed: set[int]) -> None:
        super().__init__(writer)
        self.needs_new_seed, self.rows, self.cells = needs_new_seed, job.rows, job.cells
        self.function, self.context = job.function, job.context
        self.threads, self.chunk = job.threads, job.chunk
