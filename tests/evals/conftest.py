import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from paceline.cli import main
from tests.pool.faults import Faults


class Program:
    """The real command line, with a home, a working folder and a temporary folder of its own."""

    def __init__(self, folder, monkeypatch, capsys):
        self.scratch, self._patch, self._capsys = folder / "tmp", monkeypatch, capsys
        self.scratch.mkdir()
        for name in [name for name in os.environ if name.startswith("PACELINE_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PACELINE_HOME", str(folder / "home"))
        monkeypatch.chdir(folder)

    def start(self, *words):
        return subprocess.Popen(
            [sys.executable, "-m", "paceline", *map(str, words)],
            env=os.environ | {"TMPDIR": str(self.scratch), "HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *words, status=0):
        """Standard output; or standard error, where a mistake is expected."""
        # Against a peer, nearly all the cost of a new process would be its imports.
        code, out, err = self._here(words) if "--url" in words else self._apart(words)
        assert code == status, out + err
        assert "Traceback" not in err
        return err if status == 2 else out

    def _here(self, words):
        self._patch.setattr(sys, "argv", ["paceline", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *self._capsys.readouterr()

    def _apart(self, words):
        with self.start(*words) as process:
            try:
                out, err = process.communicate(timeout=240)
            finally:
                process.kill()
        return process.returncode, out, err


@pytest.fixture
def paceline(tmp_path, monkeypatch, capsys):
    return Program(tmp_path, monkeypatch, capsys)


@pytest.fixture
def stand_ins(paceline, tmp_path_factory, monkeypatch):
    """The servers that a command starts get workers that run no model, and fail on cue."""
    faults = Faults(tmp_path_factory.mktemp("faults"))
    for name, value in faults.environment(stand_in=True).items():
        monkeypatch.setenv(name, value)
    return faults


class Peer(ThreadingHTTPServer):
    """Another make of OpenAI-compatible server. It keeps what it is sent, and answers as `reply` says."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies = []
        self.reply = lambda body: "The answer is 2"  # text, (text, finish reason) or an error's status

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # tests kill its clients
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def _send(self, status, text):
        self.send_response(status)
        self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self._send(200 if self.path == "/v1/models" else 404, json.dumps({"data": [{"id": "other"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        reply = self.server.reply(body)
        if isinstance(reply, int):
            return self._send(reply, json.dumps({"error": {"message": "not now"}}))
        text, reason = reply if isinstance(reply, tuple) else (reply, "stop")
        chunks = [{"choices": [{"delta": {"content": letter}}]} for letter in text]
        chunks.append({"choices": [{"delta": {}, "finish_reason": reason}]})
        chunks.append({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": len(text)}})
        return self._send(
            200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        )


@pytest.fixture
def peer():
    with Peer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
