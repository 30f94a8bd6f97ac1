"""Benchmark jobs when the server is told to stop."""

import asyncio
import json
import socket

import httpx
import pytest

from paceline.client.endpoint import Endpoint
from paceline.client.errors import RequestError
from paceline.config.settings import Settings
from paceline.server.admin import job_queue
from tests.pool.faults import FOREVER, faulty
from tests.support.server import until

QUEUE = "/admin/api/bench/accuracy/queue"


def test_sigterm_interrupts_jobs_and_scores_no_question_that_it_cut_off(tiny, tmp_path):
    (tmp_path / "eval-data").mkdir()
    rows = (json.dumps({"question": f"Sum {n}?", "answer": "#### 2"}) for n in range(9))
    (tmp_path / "eval-data" / "sums.jsonl").write_text("\n".join(rows))
    job = {"benchmarks": ["gsm8k"], "data": "sums.jsonl", "max_tokens": FOREVER}
    with faulty("--model", tiny.llama, stand_in=True, env={"PACELINE_HOME": tmp_path}) as server:
        server.faults.clear(step_s=0.05)
        for _ in range(2):
            server.http.post(f"{QUEUE}/add", json=job).raise_for_status()
        until(lambda: server.status()["requests"] == 4)
        server.process.terminate()
        assert server.process.wait(60) == 0

    saved = [json.loads(file.read_text()) for file in tmp_path.glob("evals/*/job.json")]
    assert [(job["state"], job["error"]) for job in saved] == [("interrupted", None)] * 2
    (result,) = (json.loads(file.read_text()) for file in tmp_path.glob("evals/*/*_*.json"))
    assert (result["planned"], result["total"], result["questions"]) == (9, 0, [])


@pytest.mark.parametrize(
    ("script", "listening", "state"),
    [("kill -TERM $$", True, "interrupted"), ("exit 2", False, "interrupted"), ("exit 2", True, "failed")],
    ids=["signalled with the server", "the server is draining", "a failure of its own"],
)
def test_a_job_that_ends_because_its_server_does_is_interrupted(
    tmp_path, monkeypatch, script, listening, state, run_async
):
    monkeypatch.setattr(job_queue, "PACELINE", ("sh", "-c", script))

    async def run(url):
        queue = job_queue.Jobs(Settings(home=tmp_path))
        jobs = [queue.add("m", ["gsm8k"], "off", [], url) for _ in range(2)]
        await asyncio.to_thread(until, lambda: all(job.state not in job_queue.ACTIVE for job in jobs))
        return [job.state for job in jobs]

    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        assert run_async(run(f"http://127.0.0.1:{port.getsockname()[1]}")) == [state] * 2


@pytest.mark.parametrize(("code", "status"), [("shutdown", 503), ("request_crashed_worker", 500)])
def test_an_answer_cut_off_by_a_shutdown_is_no_refusal_of_its_question(code, status, run_async):
    stream = "data: " + json.dumps({"error": {"message": "Ended", "code": code}}) + "\n\n"
    endpoint = Endpoint("http://127.0.0.1")
    transport = httpx.MockTransport(lambda _: httpx.Response(200, text=stream))
    endpoint._http = httpx.AsyncClient(base_url=endpoint.url, transport=transport)
    with pytest.raises(RequestError) as raised:
        run_async(endpoint.ask({"messages": []}))
    assert raised.value.status == status
