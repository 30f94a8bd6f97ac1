"""Kills and stops ranks and nodes at random under load, and checks every answer against one worker's."""

import argparse
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.pool.faults import joined, streaming
from tests.support.checkpoints import Tiny
from tests.support.nodes import serve_split
from tests.support.server import serve, until

QUESTIONS = 12
SETTINGS = {
    "PACELINE_RECOVERY__NODE_SILENCE_S": 3,
    "PACELINE_RECOVERY__WATCHDOG_S": 6,
    "PACELINE_RECOVERY__SPARE_WORKER": 1,
    "PACELINE_RECOVERY__QUARANTINE_CRASHES": 1000,  # so that it goes on drafting
    "PACELINE_THREADS": 1,
}


def answer(server, number, heard=lambda: None):
    text = f"Question {number}. " + "Say it again. " * (1 + 40 * (number % 3))
    with streaming(server, server.model, 150, number, text, temperature=number % 2) as chunks:
        got = [heard() or chunk for chunk in chunks]
    assert not any("error" in chunk for chunk in got), got[-1]
    assert got[-1]["usage"]["completion_tokens"] == 150
    return joined(got)


def strike(server, rng):
    """One of the ranks, or a whole node, which is then started again."""
    number, victim = rng.choice([signal.SIGKILL, signal.SIGSTOP]), rng.choice([None, *server.nodes])
    if victim is None or rng.random() < 0.7:
        os.kill(victim.worker_pid if victim else server.status()["pid"], number)
        return f"{number.name} to {'a node' if victim else 'the server'}'s worker", None
    for pid in (victim.process.pid, victim.worker_pid):
        os.kill(pid, number)
    return f"{number.name} to a whole node", victim


def run(model, flags, memory, count, seed=0):
    """`memory` is that of each of three machines. Gives the strikes by kind, the answers and the pauses."""
    with serve("--model", model, *flags, "--draft-tokens", 0, env={"PACELINE_THREADS": 1}) as whole:
        expected = [answer(whole, number) for number in range(QUESTIONS)]
    rng, kinds, pauses, outcomes, ending = random.Random(seed), Counter(), [], [], threading.Event()
    progress, gate = Counter(), threading.Event()

    def client(number):
        while gate.wait() and not ending.is_set():
            try:
                text = answer(server, number % QUESTIONS, lambda: progress.update("x"))
                outcomes.append(text == expected[number % QUESTIONS] or f"answer {number} changed")
            except Exception as error:
                outcomes.append(repr(error))
            number += 4

    limit = ("--memory-bytes", memory)
    with serve_split(
        model, *flags, *limit, "--split", "always", count=2, node_flags=limit, env=SETTINGS
    ) as server:
        clients = [threading.Thread(target=client, args=(first,)) for first in range(4)]
        for one in clients:
            one.start()
        try:
            for _ in range(count):
                if len(server.status()["machines"]) < 3:  # it takes a node back only when it is idle
                    gate.clear()
                    until(lambda: (now := server.status())["state"] == "ready" and len(now["machines"]) == 3)
                gate.set()
                time.sleep(rng.uniform(0.2, 1.2))
                restarts, began = server.status()["restarts"], time.monotonic()
                kind, node = strike(server, rng)
                until(lambda: server.status()["restarts"] > restarts)  # noqa: B023
                if node:
                    with suppress(psutil.Error):
                        node.kill()
                    node.start()
                until(lambda: server.status()["state"] == "ready")
                before = progress.total()
                until(lambda: progress.total() > before)  # noqa: B023
                kinds[kind] += 1
                pauses.append(time.monotonic() - began)
        finally:
            ending.set()
            gate.set()
            for one in clients:
                one.join()
    assert all(one is True for one in outcomes), Counter(outcomes)
    return kinds, len(outcomes), pauses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny = Tiny(Path(folder))
        flags = ["--draft-model", tiny.dflash(tiny.hybrid), "--draft-tokens", 2, "--max-context", 4096]
        kinds, answers, pauses = run(tiny.hybrid, flags, "4GiB", options.count, options.seed)
    print(*(f"{count} {kind}" for kind, count in sorted(kinds.items())), sep="\n")
    print(f"{answers} answers, none lost or changed. Pauses: {min(pauses):.1f} to {max(pauses):.1f} s")


if __name__ == "__main__":
    main()
