"""`paceline eval`, as a user runs it."""

import json
import signal
import threading

import psutil
import pytest

from paceline.client.accuracy.plan import read_servers, read_tasks
from paceline.client.errors import EvalError
from paceline.client.servers import Variant
from tests.support.server import until


@pytest.fixture
def sums(tmp_path):
    """Twelve questions; the answer to the even ones is 2."""
    rows = [{"question": f"Sum {n}?", "answer": f"#### {2 + n % 2}"} for n in range(12)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["eval", "--benchmark", "gsm8k", "--data", "sums.jsonl", "--output", "out"]


def number(body):
    return int(body["messages"][0]["content"].split()[1].rstrip("?"))


def saved(tmp_path, name="other_gsm8k_no-think"):
    path = tmp_path / "out" / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {"total": 0}


def test_each_outcome_is_counted_apart_and_errors_are_asked_again(paceline, peer, sums, tmp_path):
    special = {0: ("The answer is 2", "length"), 2: "No idea.", 4: 400, 6: 429}
    peer.reply = lambda body: special.pop(number(body), "The answer is 2")
    command = [*sums, "--model", "other", "--url", peer.url]

    table = paceline(*command, status=1)
    result = saved(tmp_path)
    counts = [result[key] for key in ("total", "correct", "wrong", "cut_off", "unparsed", "errors")]
    assert counts == [12, 3, 6, 1, 1, 1]
    assert (result["accuracy"], result["category_scores"]) == (0.25, {"all": 0.25})
    assert {"model_id", "benchmark", "time_s", "thinking_used", "format_version", "settings"} <= set(result)
    fields = {"id", "correct", "expected", "predicted", "question", "raw_response", "category", "time_s"}
    assert fields <= set(result["questions"][0])
    assert "25.0%" in table
    assert "8.9-53.2%" in table
    assert all(body["priority"] < 0 for body in peer.bodies)

    peer.bodies.clear()
    paceline(*command)
    assert [number(body) for body in peer.bodies] == [4]
    assert saved(tmp_path)["correct"] == 4


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_resumes_without_asking_again(paceline, peer, sums, tmp_path, ending):
    release = threading.Event()
    peer.reply = lambda body: "2" if len(peer.bodies) <= 5 or release.wait() else None
    command = [*sums, "--model", "other", "--url", peer.url, "--parallel", 1]
    with paceline.start(*command) as process:
        try:
            until(lambda: len(peer.bodies) == 6)
            if ending == signal.SIGKILL:
                assert "another run is writing to out" in paceline(*command, status=2)
                until(lambda: saved(tmp_path)["total"] == 5)
        finally:
            process.send_signal(ending)
            process.wait()
            release.set()
    assert saved(tmp_path)["total"] == 5
    paceline(*command)
    asked = [number(body) for body in peer.bodies]
    assert sorted(asked[:5] + asked[6:]) == list(range(12))
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["other_gsm8k_no-think.json"]


def test_a_larger_sample_extends_a_run_and_other_settings_never_overwrite_it(paceline, peer, sums, tmp_path):
    command = [*sums, "--model", "other", "--url", peer.url]
    paceline(*command, "--limit", 3)
    paceline(*command, "--limit", 5)
    assert len(peer.bodies) == 5
    before = saved(tmp_path)
    assert "made with max_tokens 1024, not 7" in paceline(*command, "--max-tokens", 7, status=2)
    assert "3 answers outside this sample" in paceline(*command, "--limit", 2, status=2)
    assert saved(tmp_path) == before
    paceline(*command, "--limit", 2, "--restart")
    assert saved(tmp_path)["total"] == 2


def test_several_benchmarks_follow_one_flag_and_code_is_run_when_allowed(paceline, peer, sums, tmp_path):
    (tmp_path / "code.json").write_text('{"task_id": 1, "text": "One.", "test_list": ["assert f() == 1"]}')
    peer.reply = lambda body: "```python\ndef f():\n    return 1\n```"
    data = ["--data", "gsm8k=sums.jsonl", "--data", "mbpp=code.json", "--allow-code-execution"]
    paceline(
        "eval",
        "--model",
        "other",
        "--url",
        peer.url,
        "--benchmark",
        "gsm8k=2",
        "MBPP",
        "--output",
        "out",
        *data,
    )
    assert (saved(tmp_path)["total"], saved(tmp_path, "other_mbpp_no-think")["correct"]) == (2, 1)


def test_an_ablation_runs_both_modes_on_servers_of_its_own(paceline, tiny, sums, tmp_path, stand_ins):
    (tmp_path / "paceline.toml").write_text("record_requests = true")
    flags = [
        "--thinking",
        "both",
        "--ablate",
        "prefix-cache",
        "--limit",
        4,
        "--parallel",
        2,
        "--max-tokens",
        12,
    ]
    table = paceline(*sums, "--model", tiny.hybrid, *flags)
    for mode in ("think", "no-think"):
        full, without = (
            saved(tmp_path, f"tiny-hybrid_gsm8k_{mode}{end}") for end in ("", "_without-prefix-cache")
        )
        assert full["thinking_used"] == without["thinking_used"] == (mode == "think")
        assert [turn["ids"] for turn in full["turns"]] == [turn["ids"] for turn in without["turns"]]
        assert len(full["turns"]) == 2
        assert without["settings"]["server_flags"] == ["--disable", "prefix-cache"]
    for measure in ("tok/s", "first token", "MiB", "+0.0 points", "4 of 4"):
        assert measure in table
    assert not list((tmp_path / "home").rglob("*.jsonl"))  # no question is kept for training
    assert not list(paceline.scratch.glob("paceline*"))


def test_a_killed_run_leaves_no_server_behind(paceline, tiny, sums, stand_ins):
    with paceline.start(*sums, "--model", tiny.llama) as process:
        try:
            family = until(
                lambda: len(found := psutil.Process(process.pid).children(recursive=True)) >= 3 and found
            )
        finally:
            process.kill()

    def running(member):
        try:
            return member.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    until(lambda: not any(map(running, family)))
    assert not list(paceline.scratch.glob("paceline*"))


def test_a_server_that_does_not_start_is_quoted(paceline, tiny, sums):
    assert "No such option: --limt" in paceline(*sums, "--model", tiny.llama, "--limt", 3, status=2)


def test_a_server_whose_workers_crash_at_load_is_not_waited_for(paceline, tiny, sums, stand_ins, monkeypatch):
    monkeypatch.setenv("PACELINE_RECOVERY__LOOP_CRASHES", "1")
    stand_ins.add("kill", at="load", times=None)
    assert "SIGKILL" in paceline(*sums, "--model", tiny.llama, status=2).partition("did not start")[2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: read_tasks(["humaneval"], None, [], allow_code=False), "--allow-code-execution"),
        (lambda: read_tasks(["mmlu=many"], None, [], allow_code=False), "number of questions"),
        (lambda: read_tasks(["mmlu", "bbq"], None, ["x"], allow_code=False), "--data NAME=x"),
        (lambda: read_tasks(["mmlu"], None, ["bbq=."], allow_code=False), "bbq is not among"),
        (lambda: read_tasks(["mmlu"], None, ["absent"], allow_code=False), "does not exist"),
        (
            lambda: read_servers(["m"], "http://x", None, ("--deterministic",), ablating=False),
            "--deterministic",
        ),
        (lambda: read_servers(["m"], "http://x", None, (), ablating=True), "--ablate"),
        (lambda: Variant("m", "m").without("luck"), "takes .*dflash, .* not 'luck'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(EvalError, match=message):
        mistake()
