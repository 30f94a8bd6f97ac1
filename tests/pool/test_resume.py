"""Real workers that abort, are killed and hang."""

import pytest

from tests.pool.faults import (
    FOREVER,
    ask,
    body,
    faulty,
    gone,
    joined,
    post,
    send_unread,
    streaming,
    text_of,
    threads,
)
from tests.support.rounding import is_exact, near
from tests.support.server import until

SAMPLED = {"temperature": 0.9, "presence_penalty": 0.5, "logprobs": True}


@pytest.fixture(scope="module")
def running(steady):
    sparse = steady.moe if is_exact() else steady.wide
    config = f"""
        keepalive_s = 0.05
        [recovery]
        watchdog_s = 4
        quarantine_crashes = 99
        [models.plain]
        path = "{steady.llama}"
        max_parallel = 1
        [models.dflash]
        path = "{steady.hybrid}"
        draft_model = "{steady.dflash(steady.hybrid)}"
        draft_tokens = 3
        [models.mtp]
        path = "{sparse}"
        draft_model = "{steady.mtp(sparse)}"
        draft_tokens = 2
        [models.sparse]
        path = "{steady.qwen3}"
        draft_model = "{steady.llama}"
        [profiles.voice]
        model = "plain"
        priority = 10
    """
    with faulty(config=config) as server:
        yield server


@pytest.fixture
def server(running):
    running.faults.clear()
    return running


def counts(usage):
    return usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]


@pytest.mark.parametrize("engine", ["plain", "dflash", "mtp"])
def test_a_native_abort_does_not_end_the_stream(server, engine):
    """Field case 10: the stream and its neighbour go on in a new worker, with the same text."""
    sampled, greedy = (
        ask(server, engine, 40, seed=1, **SAMPLED),
        ask(server, engine, 40, seed=2, temperature=0),
    )
    before = server.status(engine)
    server.faults.clear(step_s=0.005)
    server.faults.add("abort", after=25, seed=1)
    with threads() as start, streaming(server, engine, 40, seed=1, **SAMPLED) as stream:
        neighbour = start(ask, server, engine, 40, seed=2, temperature=0)
        chunks, neighbour = list(stream), neighbour.result()

    scores = [
        entry for c in chunks for one in c["choices"] for entry in (one["logprobs"] or {}).get("content", [])
    ]
    assert len(scores) == len(sampled["choices"][0]["logprobs"]["content"])
    assert (joined(chunks), text_of(neighbour)) == (text_of(sampled), text_of(greedy))
    assert scores == near(sampled["choices"][0]["logprobs"]["content"])
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert counts(chunks[-1]["usage"]) == counts(sampled["usage"])
    timings, after = chunks[-1]["timings"], server.status(engine)
    assert (timings["resumes"], timings["engine"]) == (1, engine)
    assert engine == "plain" or timings["draft_n"] > 0
    assert (after["state"], after["restarts"]) == ("ready", before["restarts"] + 1)
    assert gone(before["pid"])


def test_a_resumed_answer_keeps_the_chunks_of_its_sparse_prefill(server):
    asked = {"text": " ".join(map(str, range(400))), "specprefill": True, "sparse_prefill_threshold": 0}
    expected = ask(server, "sparse", 12, cache_prompt=False, **asked)
    usage, timings = expected["usage"], expected["timings"]
    assert usage["prompt_tokens_details"]["skipped_tokens"] == timings["skipped_n"] > 500
    assert timings["prompt_n"] + timings["skipped_n"] == usage["prompt_tokens"]
    server.faults.add("abort", after=5)
    reply = ask(server, "sparse", 12, **asked)
    assert (text_of(reply), reply["timings"]["resumes"]) == (text_of(expected), 1)
    assert ask(server, "sparse", 1, text=asked["text"])["timings"]["skipped_n"] == 0


def test_crashes_in_prefill_and_in_the_load_after_it_leave_reports_without_the_prompt(server):
    secret = "my password is swordfish"
    expected = ask(server, "plain", text=secret)
    server.faults.add("abort")
    server.faults.add("kill", at="load")
    reply = ask(server, "plain", text=secret)
    assert (text_of(reply), reply["timings"]["resumes"]) == (text_of(expected), 2)

    load, prefill = server.http.get("/admin/api/crashes").json()["crashes"][:2]
    assert (prefill["signal"], prefill["stage"], prefill["engine"]) == ("SIGABRT", "prefill", "plain")
    assert "scheduler.py" in prefill["stack"]
    assert "Fatal Python error" in prefill["stderr"]
    assert (load["signal"], load["id"]) == ("SIGKILL", server.status("plain")["last_crash"])
    assert server.http.get(f"/admin/api/crashes/{load['id']}").json() == load
    file = server.home / "crashes" / f"{prefill['id']}.json"
    assert file.stat().st_mode & 0o077 == 0
    assert "swordfish" not in file.read_text() + server.log()


def test_a_worker_whose_loop_hangs_is_replaced(server):
    """Field case 11: the process lives and reads its socket, but makes no progress."""
    expected, pid = ask(server, "plain", 20), server.status("plain")["pid"]
    server.faults.add("hang", after=5)
    with threads() as start:
        reply = start(ask, server, "plain", 20)
        until(lambda: server.http.get("/health").json()["models"]["plain"] == "restarting")
        assert text_of(reply.result()) == text_of(expected)
    report = server.http.get("/admin/api/crashes").json()["crashes"][0]
    assert "no progress" in report["cause"]
    assert "scheduler.py" in report["stack"]
    assert gone(pid)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decoding"])
def test_work_stops_when_the_client_leaves(server, stage, stream):
    """Field case 17: after the cancellation, at most the step under way is finished."""

    def send(seed, words=1):
        request = body(
            "plain", FOREVER, seed=seed, text=f"{stream} {stage} " + "hello " * words, stream=stream
        )
        return send_unread(server, request)

    def steps(seed, entries):
        return [entry["stage"] for entry in entries if seed in entry.get("seeds", ())]

    ask(server, "plain", 1)
    server.faults.clear(step_s=0.1)
    ahead = send(8) if stage == "queued" else None
    until(lambda: not ahead or steps(8, server.faults.trace()))
    with send(7, 8000 if stage == "prefill" else 1):
        if ahead:
            until(lambda: any(entry["seed"] == 7 for entry in server.faults.trace("submit")))
        else:
            until(lambda: stage in steps(7, server.faults.trace()))
    until(lambda: server.faults.trace("cancel"))
    if ahead:
        ahead.close()
    until(lambda: server.status("plain")["stage"] == "idle" and not server.status("plain")["requests"])

    trace = server.faults.trace()
    cancelled = next(index for index, entry in enumerate(trace) if entry["kind"] == "cancel")
    assert len(steps(7, trace[cancelled:])) <= 1
    assert ("decoding" in steps(7, trace)) == (stage == "decoding")
    assert bool(steps(7, trace)) == (stage != "queued")


def test_a_long_prefill_keeps_streams_alive_and_pads_nothing_else(server):
    """Field case 18: empty chunks under the answer's id, and no comments, which some clients cannot read."""
    server.faults.clear(step_s=0.25)
    text = server.http.post("/v1/chat/completions", json=body("plain", 1, text="a " * 600, stream=True)).text
    lines = text.split()
    assert text.count("data: ") == len([line for line in text.splitlines() if line]) > 5
    assert len({line.split('"id":"')[1].split('"')[0] for line in lines if '"id":"' in line}) == 1
    assert post(server, "plain", 1, text="b " * 600).text.startswith("{")


def test_a_voice_command_passes_a_long_job(server):
    with streaming(server, "plain", FOREVER) as job:
        until(lambda: joined([next(job)]))
        assert ask(server, "voice")["usage"]["completion_tokens"] == 8
        assert server.status("plain")["requests"] == 1
