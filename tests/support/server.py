"""The real program, on a free loopback port, with a home folder of its own."""

import os
import tempfile
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx

from paceline.cli.private import launch

TIMEOUT_S = 120


def until(condition, timeout_s=60):
    """Polls until `condition()` is true, and returns its value."""
    deadline, pause = time.monotonic() + timeout_s, 0.005
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause := min(1.5 * pause, 0.08))  # a poll takes CPU time from what it waits for
    return value


class Server:
    def __init__(self, running, home, key):
        self.url, self.process, self.log, self.wait = running.url, running.process, running.log, running.wait
        self.home, self._key = home, key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=TIMEOUT_S, trust_env=False)

    @cached_property
    def client(self):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self._key or "-", max_retries=0, timeout=TIMEOUT_S
        )

    def status(self, model=None):
        """One model's entry in /admin/api/models; by default the first."""
        models = self.http.get("/admin/api/models").json()["models"]
        return next(entry for entry in models if model is None or model in entry["names"])

    @cached_property
    def model(self):
        return self.status()["id"]


@contextmanager
def serve(*flags, env=None, config=None, ready=True):
    """`config` is the text of a paceline.toml. With `ready=False` it does not wait for the models."""
    flags = [str(flag) for flag in flags]
    with tempfile.TemporaryDirectory(prefix="paceline-test-") as folder:
        if config is not None:
            Path(folder, "paceline.toml").write_text(config)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PACELINE_")}
        environment |= {
            "PACELINE_HOME": folder,
            "PACELINE_SERVE_DOWNLOADED": "0",  # the cache is the user's own
            "PACELINE_DRAIN_S": "0",
            "PACELINE_RECOVERY__SPARE_WORKER": "0",
        }
        environment |= {name: str(value) for name, value in (env or {}).items()}
        key = (
            flags[flags.index("--api-key") + 1]
            if "--api-key" in flags
            else environment.get("PACELINE_API_KEY")
        )
        with launch(*flags, env=environment, cwd=Path(folder)) as running:
            running.wait(ready=ready, timeout_s=TIMEOUT_S)
            server = Server(running, Path(environment["PACELINE_HOME"]), key)
            try:
                yield server
            finally:
                server.http.close()
                if "client" in vars(server):
                    server.client.close()
