"""One worker against two ranks, with one core each: memory, decoding, a long prompt, and a slow link.

For delays it runs in a network namespace of its own, where all that is sent to one address comes
back late. So the ring and the orders both meet a real delay. Linux only.
"""

import argparse
import fcntl
import multiprocessing
import os
import select
import statistics
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from tests.support.nodes import KEY, node
from tests.support.server import serve

NEAR, FAR = "10.9.0.1", "10.9.0.2"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
SOURCE = (Path(__file__).parents[2] / "server/pool/watchdog.py").read_text()[:900]
PROSE = "Write a long story about a lighthouse keeper."
EDIT = f"```python\n{SOURCE}```\n\nCopy this file, and rename the class to Timer."


def _reflect(device, delay_ms):
    """Swapping a packet's two addresses leaves its checksums right."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))  # both cores are busy
    waiting = deque()
    while True:
        timeout = max(0, waiting[0][0] - time.perf_counter()) if waiting else None
        if select.select([device], [], [], timeout)[0] and (packet := os.read(device, 2**16))[0] >> 4 == 4:
            swapped = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
            waiting.append((time.perf_counter() + delay_ms.value / 1000, swapped))
        while waiting and waiting[0][0] <= time.perf_counter():
            os.write(device, waiting.popleft()[1])


def slow_link():
    device, delay_ms = os.open("/dev/net/tun", os.O_RDWR), multiprocessing.Value("d", 0, lock=False)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", b"slow", _TUN_WITHOUT_HEADER))
    for command in ("link set lo up", f"addr add {NEAR}/24 dev slow", "link set slow mtu 65000 up"):
        subprocess.run(["ip", *command.split()], check=True)
    multiprocessing.get_context("fork").Process(target=_reflect, args=(device, delay_ms), daemon=True).start()
    return delay_ms


def start(stack, model, *flags, through=None):
    """With `through`, it is split with a node that it reaches at that address."""
    env = {"PACELINE_THREADS": 1, "PACELINE_NODE_KEY": KEY}
    if through:
        host = NEAR if through == FAR else through
        other = stack.enter_context(node("--host", host, "--model-dir", model, env=env))
        flags += ("--split", "always", "--node", other.address.replace(host, through))
    server = stack.enter_context(serve("--model", model, *flags, env=env))
    server.http.timeout = 1800
    server.pids = [server.status()["pid"], *([other.worker_pid] if through else [])]
    for core, pid in zip(sorted(os.sched_getaffinity(0)), server.pids, strict=False):
        for thread in psutil.Process(pid).threads():
            os.sched_setaffinity(thread.id, [core])
    return server


def ask(server, text, tokens):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "temperature": 0}
    reply = (
        server.http.post("/v1/chat/completions", json=body | {"ignore_eos": True}).raise_for_status().json()
    )
    return reply["choices"][0]["message"]["content"], reply["timings"]


def spread(values, digits=2):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compare(name, servers, asks, key, tokens):
    """The servers take turns, so that each ratio is of neighbouring runs."""
    pairs = [[ask(server, text, tokens) for server in servers] for text in asks]
    assert all(one[0] == other[0] for one, other in pairs), "the texts differ"
    whole, split = ([pair[at][1][key] for pair in pairs] for at in (0, 1))
    ratios = [b / a for a, b in zip(whole, split, strict=True)]
    print(f"| {name} | {spread(whole, 1)} | {spread(split, 1)} | {spread(ratios)} |", flush=True)
    return pairs


def peak_bytes(pid):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def on_loopback(model, options):
    with ExitStack() as stack:
        servers = [start(stack, model, "--draft-tokens", 0, through=one) for one in (None, "127.0.0.1")]
        compare("decoding", servers, [PROSE] * options.runs, "predicted_per_second", options.tokens)
        words = (Path(__file__).parents[2] / "LICENSE").read_text().split() * 3
        tokens = servers[0].http.post("/tokenize", json={"content": " ".join(words)}).json()["tokens"]
        text = " ".join(words[: len(words) * (options.prompt - 30) // len(tokens)])
        asks = [f"{run}. {text}" for run in range(options.prompt_runs)]
        read = compare("reading a prompt", servers, asks, "prompt_per_second", 2)
        [whole], split = ([*map(peak_bytes, server.pids)] for server in servers)
        shares = " and ".join(f"{one / whole:.0%}" for one in split)
        print(
            f"| peak memory, MiB | {whole >> 20} | {' and '.join(str(x >> 20) for x in split)} | {shares} |"
        )
        print(f"The prompt had {read[0][0][1]['prompt_n']} tokens.", flush=True)


def with_delays(model, options):
    delay_ms = slow_link()
    for drafting, flags in (("off", ["--draft-tokens", 0]), ("on", [])):
        with ExitStack() as stack:
            delay_ms.value = 0
            servers = [start(stack, model, *flags, through=one) for one in (None, FAR)]
            for server in servers * 2:  # lookup then knows the answer, and so drafts alike in every run
                ask(server, EDIT, options.tokens)
            for delay in options.delays:
                delay_ms.value, asks = delay, [EDIT] * options.runs
                name = f"an edit, drafting {drafting}, {delay:g} ms each way"
                pairs = compare(name, servers, asks, "predicted_per_second", options.tokens)
                rounds = [(one["predicted_ms"] / (one["rounds"] - 1)) for _, one in pairs[-1]]
                trip = servers[1].status()["machines"][0]["round_trip_ms"]
                print(f"  a round took {rounds[0]:.1f} and {rounds[1]:.1f} ms; a ping {trip} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--prompt", type=int, default=4000)
    parser.add_argument("--prompt-runs", type=int, default=2)
    parser.add_argument("--delays", type=float, nargs="+", metavar="MS", help="Measure these instead.")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        folder = (
            options.model
            if os.path.isdir(options.model)
            else snapshot_download(
                options.model, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["onnx/*"]
            )
        )
        command = ["unshare", "--net", *["--map-root-user"] * bool(os.getuid())] if options.delays else []
        again = [sys.executable, "-m", "tests.split.measure", *sys.argv[1:], "--inside", folder]
        sys.exit(subprocess.run([*command, *again], check=False).returncode)
    print("| tokens a second | one worker | two ranks | ratio |\n|---|--:|--:|--:|")
    (with_delays if options.delays else on_loopback)(options.inside, options)


if __name__ == "__main__":
    main()
