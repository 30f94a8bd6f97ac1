"""Generated requests against a server of its own. `scripts/fuzz --help` has the options."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from paceline.config.settings import Limits
from tests.fuzz.bodies import CHAT, EMBEDDER, RERANKER, case
from tests.fuzz.sizes import large_cases
from tests.support import vision
from tests.support.server import serve

_CLIENTS = 4
_HEALTH_S, _STALL_S = 0.25, 1
_ENCODERS = {
    EMBEDDER: "sentence-transformers/all-MiniLM-L6-v2",
    RERANKER: "cross-encoder/ms-marco-MiniLM-L6-v2",
}


@contextmanager
def fuzzed_server(folder, limits, encoders):
    """The chat model is tiny and random. It takes images, thinks, and writes calls as tags."""
    models = {CHAT: vision.write(folder, "qwen3_5"), **encoders}
    config = "allow_remote_images = false\nmax_tokens = 8\nthreads = 1\n[limits]\n"
    config += "".join(f"{key} = {value}\n" for key, value in limits.given().items())
    config += "".join(f'[models.{name}]\npath = "{path}"\npreload = true\n' for name, path in models.items())
    config = config.replace(f"[models.{CHAT}]", f"[models.{CHAT}]\nmax_context = 4096")
    with serve(config=config, env={"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": "hub"}) as server:  # it may pull
        yield server


def _send(server, make):
    """The status, and what is wrong with the reply."""
    method, path, body = make()
    try:
        reply = server.http.request(method, path, content=body, headers={"content-type": "application/json"})
    except httpx.TransportError as error:
        return 0, f"{method} {path} {body[:2000]}: {error!r}"
    failed = reply.status_code >= 500 or b'"type":"server_error"' in reply.content
    return reply.status_code, failed and f"{method} {path} {body[:2000]}: {reply.text[-300:]}"


def fuzz(server, limits, count, seed):
    """The count of each status, and the failures."""
    makers = large_cases(limits)[:count]
    small = count - len(makers)
    makers += [partial(lambda i: case(random.Random(f"{seed} {i}")), i) for i in range(small)]
    random.Random(seed).shuffle(makers)
    with ThreadPoolExecutor(_CLIENTS) as pool:
        results = list(pool.map(partial(_send, server), makers))
    failures = [failure for _, failure in results if failure]
    if server.process.poll() is not None:
        failures.append("The server exited.")
    else:
        failures += [json.dumps(report) for report in server.http.get("/admin/api/crashes").json()["crashes"]]
    failures += [line for line in server.log().splitlines() if " ERROR " in line]  # such as a worker's crash
    return Counter(status for status, _ in results), failures


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/fuzz", description="Sends generated requests to a new server."
    )
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    options, limits = parser.parse_args(), Limits()
    files = ["*.json", "*.safetensors", "*.txt"]
    encoders = {name: snapshot_download(hub_id, allow_patterns=files) for name, hub_id in _ENCODERS.items()}
    with tempfile.TemporaryDirectory() as folder, fuzzed_server(Path(folder), limits, encoders) as server:
        command = [sys.executable, "-m", "tests.fuzz.watch", server.url]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher:
            watcher.stdout.readline()
            began = time.monotonic()
            statuses, failures = fuzz(server, limits, options.requests, options.seed)
            seen = watcher.communicate()[0]
    print(*failures[:20], sep="\n")
    print(
        f"{statuses.total()} requests in {time.monotonic() - began:.0f} s: {dict(sorted(statuses.items()))}"
    )
    print(f"Failures: {len(failures)}")
    if not seen:
        sys.exit("/health or the neighbouring stream failed.")
    waits = json.loads(seen)
    print(f"Slowest /health: {waits['health_s']:.3f} s (at most {_HEALTH_S})")
    print(f"Longest stall of a neighbouring stream: {waits['stall_s']:.3f} s (at most {_STALL_S})")
    sys.exit(bool(failures) or waits["health_s"] > _HEALTH_S or waits["stall_s"] > _STALL_S)


if __name__ == "__main__":
    main()
