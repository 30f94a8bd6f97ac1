"""`paceline models`, `pull` and `doctor`."""

import json
import shutil
import socket

import pytest
from huggingface_hub import constants

from paceline.cli.checks import examine
from paceline.server.pool import hub


@pytest.fixture
def cache(home, monkeypatch, tiny):
    """An empty Hugging Face cache, and a Hub that has only tiny models."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    published = {"owner/model": tiny.qwen3, "owner/drafter": tiny.dflash(tiny.qwen3)}
    fetched = []

    def download(hub_id, progress=None):
        if hub_id not in published:
            raise hub.ConfigError(f"Cannot download {hub_id}")
        fetched.append(hub_id)
        repository = home / "hub" / f"models--{hub_id.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text("0" * 40)
        return shutil.copytree(published[hub_id], repository / "snapshots" / ("0" * 40))

    monkeypatch.setattr(hub, "download", download)
    return fetched


def test_pull_fetches_what_the_settings_lack_and_models_shows_it(paceline, home, cache):
    (home / "paceline.toml").write_text(
        '[models.big]\npath = "owner/model"\ndraft_model = "owner/drafter"\npinned = true\n[profiles.voice]\n'
    )
    before = paceline("models")
    assert before.status == 0 and "big not downloaded" in before.said and not cache

    assert "--draft-model owner/drafter" in paceline("pull").out
    assert "already here" in paceline("pull").out
    assert cache == ["owner/model", "owner/drafter"]
    model, drafter = json.loads(paceline("models", "--json").out)
    assert (model["name"], model["state"], model["bits"]) == ("big", "pinned", 16)
    assert model["drafters"] == ["owner/drafter"] and "voice" in model["other_names"]
    assert (drafter["name"], drafter["kind"]) == ("owner/drafter", "dflash")


def test_pull_goes_on_after_a_failure(paceline, cache):
    result = paceline("pull", "owner/absent", "https://huggingface.co/owner/model")
    assert result.status == 2 and cache == ["owner/model"]
    assert "Cannot download owner/absent" in result.err


def test_models_lists_a_damaged_folder_with_the_reason(paceline, home, cache, tiny):
    shutil.copytree(tiny.moe, home / "all" / "whole")
    shutil.copytree(tiny.moe, home / "all" / "half", ignore=shutil.ignore_patterns("*.safetensors"))
    whole, half = json.loads(paceline("models", "--model-dir", "all", "--json").out)
    assert (whole["state"], whole["bits"]) == ("loads on demand", 4)
    assert half["state"] == "damaged" and "no .safetensors" in half["problem"]


def test_doctor_reports_every_problem_at_once(paceline, home, cache, tiny, monkeypatch):
    shutil.copytree(tiny.llama, home / "mute", ignore=shutil.ignore_patterns("tokenizer*"))
    fitting = [str(tiny.dflash(tiny.moe)), str(tiny.mtp(tiny.moe))]
    alien = shutil.copytree(tiny.dflash(tiny.qwen3), home / "alien")
    config = json.loads((alien / "config.json").read_text())
    (alien / "config.json").write_text(json.dumps(config | {"vocab_size": 248320}))
    for family in ("bert", "deberta"):
        embedder = shutil.copytree(tiny.llama, home / family)
        config = json.loads((embedder / "config.json").read_text())
        (embedder / "config.json").write_text(json.dumps(config | {"model_type": family}))
        (embedder / "modules.json").write_text('[{"type": "Transformer", "path": ""}]')
    (home / "paceline.toml").write_text(
        f"""
        memory_bytes = "1GiB"
        models.good = {{path = "{tiny.moe}", draft_model = {json.dumps(fitting)}}}
        models.mismatched = {{path = "{tiny.qwen3}", draft_model = "alien"}}
        models.huge = {{path = "{tiny.llama}", request_bytes = "2GiB"}}
        models.gone = {{path = "./gone"}}
        models.mute = {{path = "./mute"}}
        models.bert = {{path = "./bert"}}
        models.deberta = {{path = "./deberta"}}
        models.later = {{path = "owner/model"}}
        """
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("PACELINE_PORT", str(taken.getsockname()[1]))
        result = paceline("doctor")
    assert result.status == 1 and not cache
    for expected in (
        "ok device",
        f"ok drafter {fitting[0]} (dflash) fits good",
        f"ok drafter {fitting[1]} (mtp) fits good",
        f"error drafter mismatched runs without the drafter {alien}: it was made for another model",
        "error model huge needs 2.",
        "models.gone:",
        "of mute cannot be used: it has no tokenizer.json",
        "Fix: paceline pull owner/model",
        "is in use",
        "ok model bert",
        "error model deberta cannot be loaded: mlx-vlm has no embedding model of the deberta",
        "5 error(s)",
    ):
        assert expected in result.said


def test_doctor_checks_the_device_despite_a_bad_config(paceline, home):
    (home / "paceline.toml").write_text("max_contxt = 1")
    result = paceline("doctor")
    assert result.status == 1 and "the nearest is max_context" in result.out and "ok device" in result.said


def test_doctor_survives_what_an_interrupted_install_leaves(home, monkeypatch):
    (home / "half-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(home)
    assert next(examine({}, None)).topic == "versions"
