"""`serve --learn` and `forget`, through a real server."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from paceline.client.launch import PACELINE
from tests.support.server import serve, until
from tests.training.conftest import ROOMS, SCHEMA, STATES

SYSTEM = "You control a house. " * 12


def ask(server, index, **more):
    command = f"Turn {STATES[index % 2]} light {index} in the {ROOMS[index % 3]}"
    body = {
        "messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": command}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "max_tokens": 32,
        "temperature": 0,
        "enable_thinking": False,
    }
    return server.http.post("/v1/chat/completions", json=body | more).raise_for_status().json()


def text(reply):
    return reply["choices"][0]["message"]["content"]


def learning(server):
    return server.status()["learning"]


def forget(home, *flags):
    environment = os.environ | {"PACELINE_HOME": str(home)}
    return subprocess.run([*PACELINE, "forget", *flags], env=environment, capture_output=True, text=True)


@pytest.fixture
def model(tiny, tmp_path):
    """With no drafter beside it."""
    return shutil.copytree(tiny.llama, tmp_path / "models/house")


def test_it_learns_while_idle_gives_way_survives_and_forgets(model, tmp_path):
    battery, home = tmp_path / "battery", tmp_path / "home"
    battery.touch()
    env = {
        "PACELINE_HOME": home,
        "PACELINE_LEARN_IDLE_S": "0.3",
        "PACELINE_RECOVERY__BACKOFF_S": "0.1",
        "PYTHONPATH": Path(__file__).parent / "site",
        "TEST_BATTERY": battery,
    }
    with serve("--model", model, "--learn", env=env) as server:
        assert (learning(server)["activity"], server.status()["fallbacks"]) == ("collecting", [])
        assert "`paceline forget` deletes them" in server.log()
        worker = server.status()["pid"]
        before = [text(ask(server, index)) for index in range(64)]
        ask(server, 100, cache_prompt=False)
        until(lambda: learning(server)["activity"] == "on_battery")
        assert (learning(server)["answers"], learning(server)["pid"]) == (64, None)

        battery.unlink()
        lesson = psutil.Process(until(lambda: learning(server)["pid"]))
        endless = {
            "prompt": "a",
            "max_tokens": 2000,
            "ignore_eos": True,
            "stream": True,
            "cache_prompt": False,
        }
        with server.http.stream("POST", "/v1/completions", json=endless) as stream:
            next(lines := stream.iter_lines())
            assert (lesson.status(), learning(server)["activity"]) == (psutil.STATUS_STOPPED, "paused")
            lesson.send_signal(signal.SIGKILL)
            assert "data: [DONE]" in list(lines)
        until(lambda: any("a lesson failed" in notice for notice in server.status()["notices"]))

        until(lambda: learning(server)["drafter"])
        battery.touch()
        until(lambda: learning(server)["activity"] != "training")
        status, reply = server.status(), ask(server, 1)
        assert (status["pid"], status["restarts"], status["engine"]) == (worker, 0, "dflash")
        assert reply["timings"]["engine"] == "dflash"
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == reply["usage"]["prompt_tokens"] - 1
        assert [text(ask(server, index)) for index in range(8)] == before[:8]
        first = status["learning"]["lessons"][0]
        assert first["adopted"] and first["candidate"] > 2 and first["before"] == 1 and first["lookup"] > 1
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = {(s.name, s.labels.get("source")): s.value for family in families for s in family.samples}
        assert samples["paceline_learning_answers", None] == 64
        assert samples["paceline_learning_tokens_per_round", "lookup"] == first["lookup"]
        assert samples["paceline_learning_tokens_per_round", "drafter"] >= first["candidate"]
        assert home.joinpath("learnt").stat().st_mode & 0o077 == 0
        copy = shutil.copytree(learning(server)["drafter"], tmp_path / "copy")

    with serve("--model", model, "--draft-model", copy, "--draft-tokens", 7) as server:
        reply = ask(server, 2)
        assert (text(reply), server.status()["fallbacks"], learning(server)) == (before[2], [], None)
        assert not server.home.joinpath("learnt").exists()

    with serve("--model", model, "--learn", env=env) as server:
        assert (server.status()["engine"], learning(server)["answers"]) == ("dflash", 64)
        mistake = forget(home, "--model", "other")
        assert mistake.returncode == 2 and "These have learnt: house" in mistake.stderr
        worker = server.status()["pid"]
        assert "Forgot" in forget(home, "--model", model).stdout
        until(lambda: (now := server.status())["pid"] != worker and now["state"] == "ready")
        assert (server.status()["engine"], learning(server)["answers"]) == ("plain", 0)
        assert [file.name for file in home.glob("learnt/**/*") if file.is_file()] == ["lock"]
        assert text(ask(server, 3)) == before[3]
    assert forget(home).returncode == 0
    assert "Nothing is kept" in forget(home).stdout


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--memory-bytes", "700MiB", "--max-context", "1024"], "memory_bytes has no room for that"),
        (["--deterministic"], "learn has no effect: deterministic"),
    ],
)
def test_it_says_why_it_cannot_learn(model, flags, reason):
    with serve("--model", model, "--learn", *flags) as server:
        assert text(ask(server, 0))
        status = server.status()
        assert [reason in one for one in status["fallbacks"]] == [True]
        assert status["memory"]["learning"] == 0


def test_forget_follows_a_link_and_deletes_only_its_own(tmp_path):
    (own := tmp_path / "disk" / ("0a" * 8)).mkdir(parents=True)
    for file in (own / "lock", tmp_path / "disk/notes.txt"):
        file.touch()
    (tmp_path / "learnt").mkdir()
    (tmp_path / "learnt/model").symlink_to(tmp_path / "disk")
    assert forget(tmp_path).returncode == 0
    assert [file.name for file in (tmp_path / "disk").iterdir()] == ["notes.txt"]


def test_it_finds_the_models_own_drafter_to_start_from(tiny, model):
    drafter = shutil.copytree(tiny.dflash(tiny.llama), model.with_name("house-DFlash"))
    with serve("--model", model, "--learn") as server:
        status = server.status()
        assert (status["engine"], status["fallbacks"]) == ("dflash", [])
        assert status["learning"]["started_from"] == str(drafter)
        assert status["memory"]["learning"] > 0
    with serve("--model", model, "--learn", config="draft_model = []") as server:
        assert (server.status()["engine"], learning(server)["started_from"]) == ("plain", None)
