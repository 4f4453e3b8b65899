import socket

import pytest

import stepwell
from tests.support.processes import run_script


def test_neither_a_test_nor_its_children_can_connect(refused_calls_log, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = server.getsockname()

        def connect(env=None):
            with socket.socket() as client:
                client.connect(address)

        with pytest.raises(OSError, match="no network"):
            connect()
        with stepwell.Pool("CartPole-v1", 1) as pool, pytest.raises(OSError, match="no network"):
            pool.call(connect)
        script = run_script(tmp_path, f"import socket; socket.create_connection({address})")
        assert "no network" in script.stderr
        with pytest.raises(BlockingIOError):
            server.accept()
    assert refused_calls_log.read_text().count("127.0.0.1") == 3
    refused_calls_log.write_text("")
