"""The pause in a stream whose worker is killed, with and without the spare worker."""

import argparse
import itertools
import os
import signal
import statistics
import time

import psutil

from tests.pool.faults import ask, joined, streaming, text_of
from tests.support.server import serve, until

SENTENCE = "The kitchen light is on, and the bedroom lamp is off. "


def asleep(pid):
    before = psutil.Process(pid).cpu_times()
    time.sleep(0.5)
    return psutil.Process(pid).cpu_times() == before


def measure(server, text, spare):
    expected = ask(server, server.model, 48, text=text, temperature=0)
    if spare:
        pid = until(lambda: server.http.get("/admin/api/models").json()["spare_pid"])
        until(lambda: asleep(pid))
    worker, chunks, times = server.status()["pid"], [], []
    with streaming(server, server.model, 48, text=text, temperature=0) as stream:
        for chunk in stream:
            chunks.append(chunk)
            if joined([chunk]):
                times.append(time.perf_counter())
                if len(times) == 8:
                    os.kill(worker, signal.SIGKILL)
    assert joined(chunks) == text_of(expected), "the resumed answer differs"
    assert chunks[-1]["timings"]["resumes"] == 1, "the answer ended before the worker was killed"
    return expected["usage"]["prompt_tokens"], max(b - a for a, b in itertools.pairwise(times))


def main():
    parser = argparse.ArgumentParser(prog="scripts/crash-pause", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--sentences", type=int, default=1, help="the prompt's length")
    parser.add_argument("--crashes", type=int, default=3)
    options, flags = parser.parse_known_args()
    flags += ["--disable", "lookup"]  # it would repeat the reference answer in a round or two
    for spare in (False, True):
        with serve(
            "--model", options.model, *flags, env={"PACELINE_RECOVERY__SPARE_WORKER": spare}
        ) as server:
            text = SENTENCE * options.sentences + "Tell me a long story."
            sizes, pauses = zip(*(measure(server, text, spare) for _ in range(options.crashes)), strict=True)
            line = f"spare_worker={spare}, {sizes[0]} prompt tokens: "
            line += f"median pause {statistics.median(pauses):.2f} s ({min(pauses):.2f} to {max(pauses):.2f})"
            if spare:
                pid = until(lambda: server.http.get("/admin/api/models").json()["spare_pid"])
                until(lambda pid=pid: asleep(pid))
                line += (
                    f"; the spare is asleep, in {psutil.Process(pid).memory_full_info().uss / 2**20:.0f} MiB"
                )
            print(line, flush=True)


if __name__ == "__main__":
    main()
