"""A kind of drafter that Paceline does not have, added as one entry and one file: see `site/`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

from tests.support.checkpoints import save
from tests.support.server import serve

SITE = {"PYTHONPATH": str(Path(__file__).with_name("site"))}
TEXT = "Each token of this answer names the next one, so a table can draft it."


@pytest.fixture(scope="module")
def pair(tiny):
    target = tiny.scripted(TEXT)
    weights = mx.load(str(target / "model.safetensors"))
    successors = (weights["model.embed_tokens.weight"] @ weights["lm_head.weight"].T).argmax(axis=1)
    return target, save(tiny.root / "table", {}, {"successors": successors.astype(mx.int32)})


@pytest.fixture
def run(tmp_path):
    def run(*words, site=SITE, **settings):
        env = os.environ | site | {"PACELINE_HOME": tmp_path, "HF_HUB_CACHE": tmp_path}
        env |= {f"PACELINE_{key.upper()}": value for key, value in settings.items()}
        command = [sys.executable, "-m", "paceline", *words]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        return done.stdout + done.stderr

    return run


def test_it_drafts_in_a_real_server(pair):
    target, table = pair
    flags = ("--draft-model", table, "--draft-kind", "bigram", "--draft-tokens", 3, "--disable", "lookup")
    with serve("--model", target, "--max-context", 512, *flags, env=SITE) as server:
        body = {"messages": [{"role": "user", "content": "Go."}], "temperature": 0, "enable_thinking": False}
        reply = server.http.post("/v1/chat/completions", json=body).json()
        assert (server.status()["drafters"], server.status()["fallbacks"]) == (["bigram"], [])
        refusal = server.http.post("/v1/chat/completions", json=body | {"model": "table"}).json()
    assert reply["choices"][0]["message"]["content"] == TEXT
    assert reply["timings"]["engine"] == "bigram"
    assert reply["timings"]["draft_n_accepted"] > reply["usage"]["completion_tokens"] / 2
    assert "is a drafter" in refusal["error"]["message"]


def test_the_commands_know_it(pair, run):
    words = " ".join(run("serve", "--help").split())
    assert "|bigram" in words and "or bigram table" in words and "bigram, lookup" in words
    assert "table is a bigram table, not a model" in run("models", model=pair[1])
    assert "bigram, lookup" in run("bench", "--model", pair[0], "--ablate", "x")
    assert "(got 'bigram')" in run("models", site={}, disable="bigram")


def test_its_memory_is_planned_unless_it_is_disabled(pair, run):
    def context(**more):
        listing = run("models", "--json", model=pair[0], draft_model=pair[1], request_bytes="100MB", **more)
        return json.loads(listing)[0]["context"]

    assert context() == pytest.approx(100e6 / (1000 * 128 * 4 * 1.125), rel=0.02)
    assert context(disable="bigram") == 65536
