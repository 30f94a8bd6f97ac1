"""Blame, back-off, the watchdog and shutdown, through the real server with workers that run no model."""

import os
import signal
import time

import openai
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
from tests.support.server import until


@pytest.fixture(scope="module")
def running(tiny):
    drafter = f'draft_model = "{tiny.dflash(tiny.llama)}"'
    sections = {"plain": "", "looping": "", "drafted": drafter, "cleared": drafter}
    config = "[recovery]\nwatchdog_s = 1.5\nbackoff_s = 0.5\nloop_crashes = 4\n"
    config += "".join(f'[models.{name}]\npath = "{tiny.llama}"\n{more}\n' for name, more in sections.items())
    with faulty(config=config, stand_in=True) as server:
        yield server


@pytest.fixture
def server(running):
    running.faults.clear()
    return running


def test_a_stopped_worker_is_replaced_whether_busy_or_idle(server):
    """Field case 11."""
    expected = ask(server, "plain")
    server.faults.add("stop", after=3)
    assert text_of(ask(server, "plain")) == text_of(expected)
    pid = server.status("plain")["pid"]
    os.kill(pid, signal.SIGSTOP)
    until(lambda: server.status("plain")["pid"] not in (pid, None))
    assert gone(pid)
    assert "was stopped" in server.http.get("/admin/api/crashes").json()["crashes"][0]["cause"]


def test_slow_work_and_a_paused_machine_are_not_hangs(server):
    ask(server, "plain")
    pid = server.status("plain")["pid"]
    server.faults.clear(step_s=0.2)
    with streaming(server, "plain", 10) as stream:  # takes longer than the watchdog's limit
        next(stream)
        for process in (server.process.pid, pid):
            os.kill(process, signal.SIGSTOP)
        time.sleep(2)
        for process in (pid, server.process.pid):
            os.kill(process, signal.SIGCONT)
        assert list(stream)[-1]["timings"]["resumes"] == 0


def test_a_client_that_reads_nothing_holds_nobody_up(server):
    with send_unread(server, body("plain", FOREVER, stream=True)):
        until(lambda: server.faults.trace("submit"))
        assert ask(server, "plain", 3000)["timings"]["resumes"] == 0


def test_a_drafter_that_keeps_crashing_is_quarantined_until_that_is_lifted(server):
    expected = ask(server, "drafted")
    server.faults.add("abort", after=2, times=None, with_drafter=True)
    reply, status = ask(server, "drafted"), server.status("drafted")
    assert text_of(reply) == text_of(expected)
    assert (reply["timings"]["engine"], reply["timings"]["resumes"], status["engine"]) == (
        "plain",
        3,
        "plain",
    )
    assert "dflash is quarantined: it was present in 3 crashes" in status["fallbacks"][0]

    server.faults.clear(step_s=0.02)
    with streaming(server, "drafted", 40) as stream:
        first = next(stream)
        status = server.http.post("/admin/api/models/drafted/lift-quarantine").json()
        text = joined([first, *stream])
    server.faults.clear()
    assert (status["engine"], status["fallbacks"]) == ("dflash", [])
    assert text == text_of(ask(server, "drafted", 40))


@pytest.mark.parametrize("model", ["plain", "cleared"])
def test_a_request_that_keeps_killing_workers_fails_alone(server, model):
    expected = [text_of(ask(server, model, 60, seed=seed)) for seed in (1, 2)]
    engine = server.status(model)["engine"]
    server.faults.clear(step_s=0.01)
    server.faults.add("abort", after=4, seed=13, times=None)
    with threads() as start:
        neighbours = [start(ask, server, model, 60, seed=seed) for seed in (1, 2)]
        until(lambda: len(server.faults.trace("submit")) == 2)
        request = body(model, 60, seed=13)
        del request["ignore_eos"]
        with pytest.raises(openai.APIError, match="This request crashed the model's worker"):
            reply = server.client.with_options(max_retries=2).chat.completions.create(
                **request, stream=model == "plain"
            )
            list(reply)
        assert [text_of(reply.result()) for reply in neighbours] == expected
    assert sum(entry == {**entry, "seed": 13, "generated": 0} for entry in server.faults.trace("submit")) == 1
    assert ask(server, model)["timings"]["engine"] == engine  # a drafter is not left with the blame


def test_a_crash_loop_backs_off_and_recovers_by_itself(server):
    server.faults.add("kill", at="load", times=None)
    reply = post(server, "looping")
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "crash_loop")
    assert int(reply.headers["Retry-After"]) >= 1
    assert ask(server, "plain")  # other models are unharmed
    server.faults.clear()
    until(lambda: server.status("looping")["state"] == "ready")
    assert ask(server, "looping")["timings"]["resumes"] == 0


def test_health_tells_the_truth_from_start_to_drain(tiny):
    def health():
        reply = server.http.get("/health")
        return reply.status_code, reply.json()["models"]["tiny-llama"]

    env = {
        "PACELINE_RECOVERY__LOOP_CRASHES": 2,
        "PACELINE_RECOVERY__MAX_BACKOFF_S": 0.3,
        "PACELINE_DRAIN_S": 60,
    }
    options = {"stand_in": True, "ready": False, "env": env}
    with faulty(
        "--model", tiny.llama, before=lambda faults: faults.add("kill", at="load"), **options
    ) as server:
        while (seen := health()) != (200, "ready"):
            # A model is "ready" one turn of the event loop before the start is known to be over.
            assert seen in [(503, state) for state in ("unloaded", "loading", "restarting", "ready")]
            time.sleep(0.02)
        server.faults.add("kill", at="load", times=None)
        os.kill(server.status()["pid"], signal.SIGKILL)
        until(lambda: health() == (503, "backoff"))
        server.faults.clear(step_s=0.01)
        until(lambda: health() == (200, "ready"))

        # Even a crash during the drain does not cut the answer.
        server.faults.add("abort", after=40)
        with streaming(server, "tiny-llama", 60) as stream:
            next(stream)
            server.process.terminate()
            last = list(stream)[-1]
        assert (last["usage"]["completion_tokens"], last["timings"]["resumes"]) == (60, 1)
        assert server.process.wait(30) == 0
        assert all(gone(entry["pid"]) for entry in server.faults.trace())


def test_a_second_ctrl_c_ends_streams_with_an_error(tiny):
    with faulty("--model", tiny.llama, stand_in=True, env={"PACELINE_DRAIN_S": 600}) as server:
        server.faults.clear(step_s=0.02)
        with streaming(server, "tiny-llama", FOREVER) as stream:
            next(stream)
            server.process.send_signal(signal.SIGINT)
            until(lambda: "Finishing 1 request" in server.log())
            server.process.send_signal(signal.SIGINT)
            assert "shutting down" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log()


def test_no_worker_outlives_a_killed_server(tiny):
    """With real workers: one that is stopped, and the spare, which was first used for a restart."""
    with faulty("--model", tiny.llama, env={"PACELINE_RECOVERY__SPARE_WORKER": 1}) as server:

        def spare():
            return server.http.get("/admin/api/models").json()["spare_pid"]

        first = until(spare)
        os.kill(server.status()["pid"], signal.SIGKILL)
        until(lambda: server.status()["pid"] == first and server.status()["state"] == "ready")
        second = until(spare)
        os.kill(first, signal.SIGSTOP)
        server.process.kill()
        until(lambda: gone(first) and gone(second))
