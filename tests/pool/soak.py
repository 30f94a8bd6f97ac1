"""Sends the same requests to an undisturbed server and to one whose workers keep failing, and compares."""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.pool.soak_requests import ENGINES, make_request, outcome
from tests.support.checkpoints import Tiny
from tests.support.server import serve

SIGNALS = (signal.SIGABRT, signal.SIGKILL, signal.SIGSTOP)
MIB = 2**20
MOST_GROWTH = 16 * MIB  # over the second half of a run, when the caches are full


def configure(tiny):
    return f"""
        threads = 1  # three workers share the machine
        prefix_cache_bytes = "8MiB"
        disk_cache_bytes = "64MiB"
        [recovery]
        watchdog_s = 3
        quarantine_crashes = 1_000_000  # or the drafted engines would be plain for most of the run
        [models.plain]
        path = "{tiny.llama}"
        [models.dflash]
        path = "{tiny.hybrid}"
        draft_model = "{tiny.dflash(tiny.hybrid)}"
        draft_tokens = 4  # the governor would park a drafter with random weights
        [models.mtp]
        path = "{tiny.moe}"
        draft_model = "{tiny.mtp(tiny.moe)}"
        draft_tokens = 2
    """


class Run:
    def __init__(self, server, options, deadline):
        self.server, self.options, self.deadline = server, options, deadline
        self.results, self.sent, self.samples = {}, Counter(), []
        self._struck = set()

    def statuses(self):
        return self.server.http.get("/admin/api/models").json()["models"]

    def send(self, index, request):
        try:
            left = max(0.001, self.deadline - time.monotonic())
            self.results[index] = outcome(self.server.http.post(request[0], json=request[1], timeout=left))
        except (ValueError, httpx.HTTPError) as error:
            self.results[index] = error if time.monotonic() < self.deadline else TimeoutError()

    def strike(self, rng):
        """Signals a worker that has requests, whatever its stage. False if there is none just now."""
        targets = [s for s in self.statuses() if s["requests"] and s["pid"] and s["pid"] not in self._struck]
        if not targets:
            return False
        target, how = rng.choice(targets), rng.choice(SIGNALS)
        self._struck.add(target["pid"])
        with contextlib.suppress(ProcessLookupError):
            os.kill(target["pid"], how)
            self.sent[how.name] += 1
            return True
        return False

    def go(self, requests, faults, rng):
        """Works in quarters, and takes the measure of the idle processes after each."""
        quarter = -(-len(requests) // 4)
        with ThreadPoolExecutor(self.options.connections) as pool:
            for part in range(4):
                indexes = range(part * quarter, min(len(requests), (part + 1) * quarter))
                count = faults * (part + 1) // 4 - self.sent.total()
                due = sorted(
                    rng.choices(indexes[: -self.options.connections] or indexes, k=count), reverse=True
                )
                work = [pool.submit(self.send, index, requests[index]) for index in indexes]
                while not all(future.done() for future in work):
                    time.sleep(rng.uniform(0.005, 0.05))
                    if due and due[-1] <= len(self.results) and self.strike(rng):
                        due.pop()
                self.sample()
                print(f"  {len(self.results)} requests, {self.sent.total()} faults", flush=True)

    def sample(self):
        processes = {"front end": self.server.process.pid}
        if not self.sent:  # otherwise the workers are too young to say anything
            processes |= {f"{status['id']} worker": status["pid"] for status in self.statuses()}
        self.samples.append({name: self.measure(psutil.Process(pid)) for name, pid in processes.items()})

    @staticmethod
    def measure(process):
        """Its memory, and its open files less the clients' connections, whose number varies."""
        return process.memory_info().rss, process.num_fds() - len(process.net_connections("tcp"))

    def problems(self):
        if late := sum(isinstance(result, TimeoutError) for result in self.results.values()):
            yield f"{late} requests were not answered within --minutes"
        for index, result in sorted(self.results.items()):
            if isinstance(result, ValueError | httpx.HTTPError):
                yield f"request {index} failed: {result!r}"
        for name in self.samples[0]:
            memory, files = zip(*(sample[name] for sample in self.samples), strict=True)
            print(f"  {name}: {[round(size / MIB) for size in memory]} MiB, {list(files)} open files")
            if memory[3] - memory[1] > MOST_GROWTH:
                yield f"the memory of the {name} grew"
            if files[3] > min(files) + 2 * (len(ENGINES) + 1):  # workers may be between lives
                yield f"the open files of the {name} grew"
        if len(psutil.Process(self.server.process.pid).children()) > len(ENGINES) + 1:
            yield "workers were left behind"


def soak(options):
    """Returns what went wrong."""
    rng, deadline = random.Random(options.seed), time.monotonic() + 60 * options.minutes
    requests, runs, problems = [make_request(rng) for _ in range(options.requests)], [], []
    with tempfile.TemporaryDirectory() as folder:
        config = configure(Tiny(Path(folder)))
        for faults in (0, options.faults):
            print(f"{options.requests} requests on {options.connections} connections, with {faults} faults")
            with serve(config=config, env={"PACELINE_RECOVERY__SPARE_WORKER": bool(faults)}) as server:
                run, began = Run(server, options, deadline), time.monotonic()
                run.go(requests, faults, rng)
                problems += run.problems()
                stages = Counter(
                    crash["stage"] for crash in server.http.get("/admin/api/crashes").json()["crashes"]
                )
                restarts = sum(status["restarts"] for status in run.statuses())
                print(
                    f"  {time.monotonic() - began:.0f} s; {restarts} restarts", dict(run.sent), dict(stages)
                )
                runs.append(
                    {i: result for i, result in run.results.items() if not isinstance(result, Exception)}
                )
    calm, rough = runs
    for index in sorted(calm.keys() & rough.keys()):
        if calm[index][0] != rough[index][0]:
            problems.append(f"request {index} differs: {requests[index]}\n{calm[index]}\n{rough[index]}")
    if run.sent.total() < options.faults:
        problems.append(f"only {run.sent.total()} faults found a worker to strike")
    timings = [timings for _, timings in rough.values()]
    print(f"Answered: {dict(Counter(one['engine'] for one in timings))}")
    print(f"Resumed: {dict(sorted(Counter(one['resumes'] for one in timings).items()))} (times: requests)")
    return problems


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    for name, default in {
        "requests": 2000,
        "connections": 8,
        "faults": 100,
        "minutes": 30,
        "seed": 0,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    options = parser.parse_args()
    if options.requests < 16 or options.connections < 1:
        parser.error("it needs at least 16 requests and one connection")
    problems = soak(options)
    print(
        "\n".join(problems[:20]),
        f"{len(problems)} problems" if problems else "No request failed or differed.",
        sep="\n",
    )
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
