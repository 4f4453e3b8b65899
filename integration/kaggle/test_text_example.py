"""examples/text_game.py, against a stand-in for a model's server."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.processes import ROOT, run_script


class Bisecting(BaseHTTPRequestHandler):
    """It wins, if each prompt holds the hints of its own game and of no other."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, request["model"]) == ("/v1/chat/completions", "stand-in")
        low, high = 1, 20
        prompt = request["messages"][0]["content"]
        for guess, hint in re.findall(r"I say \[(\d+)\]\n.* is (higher|lower)", prompt):
            low, high = (int(guess) + 1, high) if hint == "higher" else (low, int(guess) - 1)
        message = {"role": "assistant", "content": f"I say [{(low + high) // 2}]"}
        body = json.dumps({"choices": [{"message": message}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def url(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bisecting, bind_and_activate=False) as server:
        server.socket.bind(server.server_address)  # Its own way would look up this host's name.
        server.socket.listen()
        address = "{}:{}".format(*server.socket.getsockname())
        monkeypatch.setenv("STAND_IN_ADDRESS", address)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        threading.Thread(target=server.serve_forever).start()
        yield f"http://{address}/v1"
        server.shutdown()


def test_groups_are_played_stored_and_exported(url, tmp_path):
    script = (ROOT / "examples/text_game.py").read_text()
    out = ["--out", tmp_path / "run", "--groups", 5]
    result = run_script(tmp_path, script, "stand-in", "--url", url, *out)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [f"group {g}: [1.0, 1.0, 1.0, 1.0]" for g in range(5)]

    games = {}
    for episode in map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines()):
        assert episode["actions"][0] == "I say [10]"
        games.setdefault(episode["group"], set()).add(tuple(episode["actions"]))
    assert [len(each) for each in games.values()] == [1] * 5  # A group shares its number.
    assert len(set.union(*games.values())) > 1
