"""Downloading, configuring and removing models on a running server."""

import json
import os
import shutil
import subprocess
import tomllib
from urllib.parse import quote

import ollama
import pytest

from paceline.client.launch import PACELINE
from tests.pool.faults import ask, faulty, joined, post, streaming, text_of, threads
from tests.support.hub import files_of, mock_hub
from tests.support.server import until
from tests.support.small_gguf import write_gguf

CONFIG = """\
# Mine.
max-parallel = 4   # four is plenty

[models."*"]
top_k = 7

# For the kitchen.
[profiles.voice]
temperature = 0.3  # calm
"""


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("everyday")
    shutil.copytree(tiny.qwen3, root / "mine/own")
    with mock_hub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": root / "hub", "HF_HUB_OFFLINE": 0, "no_proxy": "*"}
        env |= {
            "PACELINE_SERVE_DOWNLOADED": 1,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "HF_HUB_DISABLE_TELEMETRY": 1,
        }
        flags = ["--model", tiny.llama, "--model-dir", root / "mine", "--seed", 5]
        with faulty(*flags, env=env, config=CONFIG) as running:
            running.hub, running.root, running.file = hub, root, running.home / "paceline.toml"
            running.env = (
                os.environ
                | {key: str(value) for key, value in env.items()}
                | {"PACELINE_HOME": str(running.home)}
            )
            yield running


def run(server, *words, stdin=""):
    return subprocess.run([*PACELINE, *words], env=server.env, input=stdin, capture_output=True, text=True)


def names(server):
    return [
        model["id"] for model in server.http.get("/v1/models").json()["data"] if "no-think" not in model["id"]
    ]


def patch(server, model, **values):
    return server.http.patch(f"/admin/api/models/{model}/settings", json=values)


def test_pull_then_use_then_remove(server, tiny):
    server.hub.publish(files_of(tiny.qwen3))
    assert "`paceline pull`" in post(server, "owner/model").json()["error"]["message"] and not server.hub.sent
    fit = server.http.post("/admin/api/fit", json={"model": "https://huggingface.co/owner/model"}).json()
    assert (
        fit["fits"]
        and server.hub.part_bytes < fit["download_bytes"] / 10
        and "owner/model" not in names(server)
    )

    assert run(server, "pull", "owner/model").returncode == 0
    assert text_of(ask(server, "owner/model")) and names(server)[0] == "tiny-llama"
    listed = run(server, "ps", "--url", server.url).stdout.splitlines()
    assert [line.split()[0] for line in listed] == ["name", "tiny-llama", "owner/model"]

    assert server.http.put("/admin/api/profiles/new", json={"model": "owner/model"}).status_code == 200
    assert (
        run(server, "models", "--model-dir", server.root / "mine").returncode == 0
    )  # and so would the next start
    server.http.delete("/admin/api/profiles/new")

    assert "It is kept" in run(server, "rm", "owner/model", stdin="n\n").stdout and "owner/model" in names(
        server
    )
    assert run(server, "rm", "owner/model", stdin="y\n").returncode == 0
    assert "owner/model" not in names(server) and not list(server.root.glob("hub/models--*"))


def test_a_configured_model_that_was_removed_is_pulled_again(server, tiny):
    client = ollama.Client(server.url, trust_env=False)
    server.hub.publish(files_of(tiny.qwen3))
    client.pull("owner/model")
    assert patch(server, "owner/model", top_k=3).status_code == 200
    client.delete("owner/model")
    server.hub.publish(files_of(tiny.llama))
    assert client.pull("owner/model").status == "success" and "owner/model" in names(server)
    server.http.delete("/admin/api/models/owner/model/settings")
    client.delete("owner/model")


def test_ollamas_client_pulls_with_progress_and_deletes_one_file_of_two(server, tmp_path):
    files = {
        f"m-{tag}.gguf": write_gguf(tmp_path / "m.gguf", metadata={"general.name": tag}).read_bytes()
        for tag in ("Q4_K_M", "Q8_0")
    }
    server.hub.publish(files)
    client = ollama.Client(server.url, trust_env=False)
    lines = list(client.pull("hf.co/owner/model:q8_0", stream=True))
    assert lines[-1].status == "success" and lines[-2].completed == lines[-2].total == len(
        files["m-Q8_0.gguf"]
    )
    assert client.pull("hf.co/owner/model:Q4_K_M").status == "success"
    assert [
        client.show(name).modelinfo["general.basename"]
        for name in ("hf.co/owner/model:q8_0", "hf.co/owner/model")
    ] == [
        "owner/model:Q8_0",
        "owner/model:Q4_K_M",
    ]
    client.delete("hf.co/owner/model:q8_0")
    assert [name for name in names(server) if "/" in name] == ["owner/model:Q4_K_M"]
    assert len(list(server.root.glob("hub/models--*/blobs/*"))) == 1
    client.delete("owner/model:Q4_K_M")
    with pytest.raises(ollama.ResponseError, match="the Hub has no such model"):
        list(client.pull("hf.co/owner/absent", stream=True))
    with pytest.raises(ollama.ResponseError, match=r"hf\.co/OWNER/NAME"):
        client.pull("llama3")


def test_a_stranger_neither_downloads_nor_deletes_and_nobody_deletes_what_is_not_ours(server, tiny):
    def delete(name, **headers):
        return server.http.request("DELETE", "/api/delete", json={"model": name}, headers=headers)

    proxied = {"X-Forwarded-For": "192.0.2.1"}
    assert server.http.post("/api/pull", json={"model": "owner/model"}, headers=proxied).status_code == 403
    assert server.http.post("/api/pull", json={"model": "own"}, headers=proxied).json() == {
        "status": "success"
    }
    assert delete("own", **proxied).status_code == 403
    (server.home / "models").mkdir(exist_ok=True)
    (server.home / "models/linked").symlink_to(tiny.qwen3)
    for name, reason in {
        "own": "did not download",
        "linked": "did not download",
        "voice": "another name",
    }.items():
        assert reason in delete(name).json()["error"]
    assert delete("tiny-llama").status_code == 409 and delete("absent").status_code == 404
    assert (
        "did not download" in delete(str(tiny.qwen3)).json()["error"]
        and (tiny.qwen3 / "config.json").exists()
    )
    (server.home / "models/linked").unlink()


def test_a_change_is_saved_with_the_comments_and_waits_for_running_answers(server, tiny):
    loads = server.status()["loads"]
    assert patch(server, "tiny-llama", aliases=["small"], max_tokens=3).status_code == 200
    assert ask(server, "small", None)["usage"]["completion_tokens"] == 3 and server.status()["loads"] == loads

    server.faults.clear(step_s=0.02)
    with streaming(server, "tiny-llama", 40) as chunks, threads() as later:
        first = next(chunks)
        changed = patch(server, "small", draft_model=[str(tiny.dflash(tiny.llama))], max_tokens=None).json()
        assert changed["status"]["pending"] == "reload" and "max_tokens" not in changed["settings"]
        after = later(ask, server, "small", 40)
        rest = [first, *chunks]
    assert (rest[-1]["timings"]["engine"], rest[-1]["timings"]["resumes"]) == ("plain", 0)
    assert after.result()["timings"]["engine"] == "dflash" and text_of(after.result()) == joined(rest)
    server.faults.clear()

    text = server.file.read_text()
    assert all(line in text for line in CONFIG.splitlines())
    section = tomllib.loads(text)["models"]["tiny-llama"]
    assert section == {
        "top_k": 7,
        "path": str(tiny.llama),
        "aliases": ["small"],
        "draft_model": [str(tiny.dflash(tiny.llama))],
    }
    rows = json.loads(run(server, "models", "--json").stdout)  # as the next start would read it
    assert rows[0]["other_names"][1:] == ["small", "voice"]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"max_contxt": 5}, "the nearest is max_context"),
        ({"temperature": -1}, "greater than or equal to 0"),
        ({"stop": [None]}, "cannot hold"),
        ({"aliases": ["voice"]}, "already taken"),
        ({"draft_model": "owner/model"}, "not downloaded"),
        ({"request_bytes": "9000GiB"}, "memory budget"),
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
        ({"seed": 1}, "--seed"),
        ({"path": "/"}, "in the file alone"),
    ],
)
def test_a_mistake_changes_nothing(server, values, reason):
    before = server.file.read_bytes(), names(server)
    assert reason in patch(server, "own", **values).json()["error"]["message"]
    assert (server.file.read_bytes(), names(server)) == before


def test_profiles_and_sections_come_and_go(server):
    name = 'a "b".c'
    route = f"/admin/api/profiles/{quote(name)}"
    made = server.http.put(route, json={"model": "own", "chat_template_kwargs": {"x": 1}, "max_tokens": 2})
    assert made.json()["profiles"][name]["max_tokens"] == 2 and name in names(server)
    assert server.http.put(route, json={"model": "tiny-llama"}).json()["profiles"][name] == {
        "model": "tiny-llama"
    }
    assert name in server.status("tiny-llama")["names"]
    assert server.http.put(route, json={"model": "absent"}).status_code == 400
    assert server.http.delete(route).status_code == 200 and name not in names(server)

    assert patch(server, "own", max_context=512).json()["status"]["max_context"] == 512
    assert server.http.delete("/admin/api/models/own/settings").json() == {"served": True}
    assert (
        server.status("own")["max_context"] > 512
        and "own" not in tomllib.loads(server.file.read_text())["models"]
    )


def test_unloading_shows_that_it_waits_and_ends_a_pin(server):
    server.http.post("/admin/api/models/tiny-llama/pin")
    server.faults.clear(step_s=0.02)
    with threads() as later:
        with streaming(server, "tiny-llama", 1000) as chunks:
            next(chunks)
            done = later(server.http.post, "/admin/api/models/tiny-llama/unload")
            until(lambda: server.status()["pending"] == "unload")
        assert [done.result().json()[key] for key in ("state", "pinned", "pending")] == [
            "unloaded",
            False,
            None,
        ]
