"""The accuracy queue."""

import pytest

from paceline.client.accuracy.results import Result
from paceline.client.accuracy.tables import comparison
from paceline.config.settings import Settings
from paceline.server.admin.job_queue import Job, Jobs
from tests.support.server import until

QUEUE = "/admin/api/bench/accuracy/queue"


def add(server, **fields):
    return server.http.post(f"{QUEUE}/add", json={"model_id": "<b>bold", "benchmarks": ["gsm8k"]} | fields)


def reached(server, job, condition):
    return until(lambda: condition(now := server.http.get(f"{QUEUE}/{job['id']}").json()) and now)


def test_jobs_run_in_turn_move_the_statistics_and_can_be_cancelled(server, sums):
    before = server.http.get("/admin/api/stats").json()
    long = add(server, data=sums, batch_size=1).json()
    dropped = add(server, data=sums).json()
    short = add(server, data={"gsm8k": sums}, benchmarks={"gsm8k": 3}, enable_thinking=False).json()
    assert server.http.delete(f"{QUEUE}/{dropped['id']}").json()["state"] == "cancelled"

    assert reached(server, long, lambda job: job["answered"] or job["error"])["planned"] == 5000
    during = server.http.get("/admin/api/stats").json()
    assert during["output_tokens"] > before["output_tokens"]
    assert during["tokens_per_second"] > 0
    assert [job["state"] for job in server.http.get(QUEUE).json()["jobs"][-3:]] == [
        "running",
        "cancelled",
        "queued",
    ]

    cancelled = server.http.post(f"{QUEUE}/{long['id']}/cancel").json()
    assert (cancelled["state"], cancelled["results"][0]["accuracy"]) == ("cancelled", 1)
    (result,) = reached(server, short, lambda job: job["state"] == "done")["results"]
    whole = server.http.get(f"{QUEUE}/{short['id']}/results/{result['file']}").json()
    assert [answer["predicted"] for answer in whole["questions"]] == ["2"] * 3
    assert server.http.delete(f"{QUEUE}/{short['id']}").status_code == 409

    resumed = server.http.post(f"{QUEUE}/{long['id']}/resume").json()
    assert resumed["answered"] == cancelled["answered"]
    reached(server, long, lambda job: job["answered"] > cancelled["answered"])
    server.http.delete(f"{QUEUE}/{long['id']}")


def test_a_job_that_fails_says_why(server, sums):
    job = add(server, benchmarks=["mmlu"], data=sums).json()
    assert "has no field 'choices'" in reached(server, job, lambda job: job["state"] == "failed")["error"]


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model_id": "absent"}, 404, "absent"),
        ({"model_id": "embedder"}, 400, "Choose a chat model"),
        ({"benchmarks": ["gsm"]}, 400, "did you mean gsm8k"),
        ({"benchmarks": []}, 400, "at least one"),
        ({"benchmarks": ["humaneval"]}, 403, "--allow-code-execution"),
        ({"data": "absent"}, 400, "eval-data"),
        ({"data": "x" * 5000}, 400, "eval-data"),
        ({"data": "absent", "benchmarks": ["gsm8k", "mmlu"]}, 400, "whose data"),
        ({"limt": 3}, 400, "limt"),
    ],
)
def test_a_bad_job_is_refused_at_once(server, fields, status, message):
    response = add(server, **fields)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_a_job_names_its_data_and_never_a_path(server, sums):
    before = server.http.get(QUEUE).json()
    assert before["data"] == [sums]
    (outside := server.home / "outside.jsonl").write_text('{"question": "Sum?", "answer": "2"}')
    inside = server.home / "eval-data" / sums
    for name in (str(outside), "../outside.jsonl", str(inside), f"./{sums}", "..", ".", "", "~", "\0"):
        for data in (name, {"gsm8k": name}):
            response = add(server, data=data)
            assert response.status_code == 400
            assert response.json()["error"]["message"].endswith(f"not a path. Available: {sums}")
    assert "no benchmark" in add(server, data={f"gsm8k={outside}": sums}).json()["error"]["message"]
    assert len(server.http.get(QUEUE).json()["jobs"]) == len(before["jobs"])


def test_jobs_outlast_the_server_and_wait_to_be_resumed(tmp_path, run_async):
    settings = Settings(home=tmp_path)

    async def queue_and_stop():
        jobs = Jobs(settings)
        job = jobs.add("m", ["gsm8k"], "off", ["--help"], "unused")
        await jobs.close()
        return job.id

    id = run_async(queue_and_stop())
    (tmp_path / "evals" / "damaged").mkdir()
    (tmp_path / "evals" / "damaged" / "job.json").write_text("{")
    assert [(job.id, job.state) for job in Jobs(settings).all.values()] == [(id, "interrupted")]

    jobs = Jobs(settings)
    run_async(jobs.cancel(jobs.all[id]))
    assert Jobs(settings).all[id].state == "cancelled"
    run_async(jobs.remove(jobs.all[id]))
    assert not jobs.all and [path.name for path in (tmp_path / "evals").iterdir()] == ["damaged"]


@pytest.mark.parametrize(
    ("stored", "advice"),
    [
        ("cannot download x: no\nTo use a copy that you have, give it with --data.", "eval-data, and choose"),
        ("down\nThe answers so far are saved; the same command resumes.", "the job can be resumed"),
        ("cannot resume. Choose another --output, or add --restart to discard it.", "Add a new job"),
    ],
)
def test_a_jobs_error_advises_no_flag(tmp_path, run_async, stored, advice):
    job = Job(id="j", created="", model_id="m", benchmarks=[], thinking="off", flags=[], error=stored)
    error = run_async(Jobs(Settings(home=tmp_path)).status(job))["error"]
    assert advice in error and " --" not in error


def test_the_commands_table_says_whether_the_model_really_thought():
    results = [
        Result(model_id="m", benchmark="b", thinking=True, thinking_used=used, total=1)
        for used in (False, True)
    ]
    assert [cell.plain for cell in comparison(results).columns[2].cells] == ["off (asked: on)", "on"]
