"""examples/llm_agent.py, against a mock server on loopback and, if one is named, against a real one."""

import base64
import io
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

import habitat_sdb
from habitat_sdb.agents.loading import import_named

EXAMPLE = Path(__file__).parents[2] / "examples" / "llm_agent.py"


@pytest.fixture
def evaluate(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(name):
        settings = {"eval.episodes": 2, "habitat.environment.max_episode_steps": 3}
        return habitat_sdb.evaluate(import_named(f"{EXAMPLE}:{name}"), settings, experiment="demo", out=tmp_path)

    return run


@pytest.fixture
def requests_made(monkeypatch):
    """Serves a model that is busy once, then takes the first option and then stops."""
    made = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            made.append(request | {"path": self.path, "key": self.headers["Authorization"]})
            answer = "Onward. **Action:** 1" if "Your moves: none" in str(request) else "Here.\nAction: 0"
            self.send_response(200 if len(made) > 1 else 429)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_MODEL", "first")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
        yield made
        server.shutdown()


def test_the_text_agent_asks_once_a_step_and_keeps_the_answers(evaluate, requests_made, monkeypatch, tmp_path):
    result = evaluate("TextAgent")
    assert [row["thoughts"] for row in result.episodes] == [["Onward. **Action:** 1", "Here.\nAction: 0"]] * 2
    assert [len(row["trajectory"]) for row in result.episodes] == [2, 2] and len(requests_made) == 5
    first = requests_made[0]
    assert (first["path"], first["key"], first["model"]) == ("/v1/chat/completions", "Bearer sk-private", "first")
    assert result.episodes[0]["instruction"] in first["messages"][0]["content"]
    assert not any(b"sk-private" in file.read_bytes() for file in tmp_path.rglob("*.json*"))
    monkeypatch.setenv("OPENAI_MODEL", "second")
    with pytest.raises(habitat_sdb.UserError, match=r"settings\.model"):
        evaluate("TextAgent")


def test_the_picture_agent_sends_a_picture_after_each_move(evaluate, requests_made):
    assert not evaluate("PictureAgent").details["failed"]
    parts = requests_made[0]["messages"][0]["content"][2:]
    assert parts and all(". Go " in part["text"] for part in parts[::2])
    for part in parts[1::2]:
        assert Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2]))).size == (32, 32)


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 100


@pytest.mark.skipif("HABITAT_SDB_LLM_AGENT" not in os.environ, reason="needs a real server; see docs/agents.md")
def test_a_real_server_answers(evaluate):
    result = evaluate(os.environ["HABITAT_SDB_LLM_AGENT"])
    assert not result.details["failed"] and all(row["thoughts"][0] for row in result.episodes)
