import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Program:
    """The real command line, with a home, a working folder and a temporary folder of its own."""

    def __init__(self, folder):
        self.scratch = folder / "tmp"
        self.scratch.mkdir()
        env = {name: value for name, value in os.environ.items() if not name.startswith("PACELINE_")}
        env |= {"PACELINE_HOME": str(folder / "home"), "TMPDIR": str(self.scratch), "HF_HUB_OFFLINE": "1"}
        self._options = {"env": env, "cwd": folder, "text": True}
        self._options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    def start(self, *words):
        return subprocess.Popen([sys.executable, "-m", "paceline", *map(str, words)], **self._options)

    def __call__(self, *words, status=0):
        """Standard output; or standard error, where a mistake is expected."""
        with self.start(*words) as process:
            try:
                out, err = process.communicate(timeout=240)
            finally:
                process.kill()
        assert process.returncode == status, out + err
        assert "Traceback" not in err
        return err if status == 2 else out


@pytest.fixture
def paceline(tmp_path):
    return Program(tmp_path)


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
