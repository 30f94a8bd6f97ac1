"""Real `paceline node` processes on loopback."""

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from paceline.client.launch import PACELINE
from tests.support.server import serve, until

KEY = "a-key-of-sixteen-or-more"


class Node:
    def __init__(self, folder, flags, env):
        self.home, self._flags = Path(folder), [str(flag) for flag in flags]
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("PACELINE_")}
        self._env |= {
            "PACELINE_HOME": folder,
            "PACELINE_NODE_KEY": KEY,
            "PACELINE_RECOVERY__SPARE_WORKER": "0",
        }
        self._env |= {name: str(value) for name, value in env.items()}
        self.port = 0
        self.start()

    def start(self):
        """Again, it takes the same port."""
        with (self.home / "log").open("w") as log:
            command = [*PACELINE, "node", "--port", str(self.port), *self._flags]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self._env, cwd=self.home)
        return self

    def log(self):
        return (self.home / "log").read_text()

    @property
    def address(self):
        found = until(
            lambda: re.search(r"--node (\S+:(\d+))\n", self.log()) or self.process.poll() is not None
        )
        assert found is not True, self.log()
        self.port = int(found[2])
        return found[1]

    @property
    def worker_pid(self):
        return int(re.findall(r"in process (\d+)", self.log())[-1])

    def kill(self):
        if self.process.poll() is None:
            children = psutil.Process(self.process.pid).children()
            self.process.kill()
            self.process.wait()
            psutil.wait_procs(children, timeout=0.1)


@contextmanager
def node(*flags, env=None):
    with tempfile.TemporaryDirectory(prefix="paceline-node-", ignore_cleanup_errors=True) as folder:
        running = Node(folder, flags, env or {})
        try:
            yield running
        finally:
            running.kill()


@contextmanager
def serve_split(model, *flags, count=1, node_flags=(), env=None, start=serve, **options):
    """`serve`, with `.nodes`, which have the model's folder. Each rank has one thread."""
    env = {"PACELINE_THREADS": 1} | (env or {})
    with ExitStack() as stack:
        own = ("--model-dir", model) if Path(model).exists() else ()
        nodes = [stack.enter_context(node(*own, *node_flags, env=env)) for _ in range(count)]
        named = [flag for one in nodes for flag in ("--node", one.address)]
        with start(
            "--model", model, *named, *flags, env=env | {"PACELINE_NODE_KEY": KEY}, **options
        ) as server:
            server.nodes = nodes
            yield server
