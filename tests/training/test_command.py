"""`paceline train` as a user runs it."""

import json
import shutil
import signal
import stat
from types import SimpleNamespace

import gguf
import mlx.core as mx
import numpy as np
import pytest

from paceline.engines.drafters.base import Asking
from paceline.engines.offline.training import run
from paceline.engines.offline.training.learner import Learner
from tests.engines.harness import Rig, prompt
from tests.engines.test_dflash import write_gguf
from tests.support.checkpoints import read_config, write_dflash
from tests.support.server import serve

KINDS = ["dflash", "mtp", "eagle3"]
BRIEF = ("--limit", 6, "--thinking", "off", "--keep-features")


def result(folder):
    return json.loads((folder / "training.json").read_text())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trained(tiny, train, commands, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for kind in KINDS:
        flags = ("--thinking", "both", "--epochs", 2, "--keep-features")
        train(tiny.moe, kind, folder / kind, "--data", commands, *flags)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_run_on_a_quantised_hybrid_moe_raises_held_out_acceptance(trained, kind):
    scores = result(trained / kind)["scores"]
    assert [(score["thinking"], score["prompts"]) for score in scores] == [(False, 3), (True, 3)]
    for score in scores:
        assert score["after"] > 1.3 * score["before"]
        assert score["lookup"] > 1
    assert result(trained / kind)["answers"] == 2 * 27
    assert not (trained / kind / "checkpoint").exists()


@pytest.fixture
def reference(monkeypatch):
    package = pytest.importorskip("dflash.model_mlx")
    monkeypatch.setattr(package, "snapshot_download", lambda path, **_: path)
    return package


def test_z_labs_package_gives_the_same_logits(tiny, trained, reference):
    theirs, engine = reference.load_draft(str(trained / "dflash")), Rig(tiny.moe, trained / "dflash").engine
    theirs.set_dtype(mx.float32)
    ends, (ours,), tokens = engine.target.ends, engine.drafters, prompt(301)  # longer than the window
    theirs.embed_tokens = lambda ids: ends.embed(ids[0])[None].astype(mx.float32)
    theirs.lm_head = lambda hidden: ends.head(hidden[0])
    features = mx.array(np.random.default_rng(0).standard_normal((300, 64 * len(ours.taps)), np.float32))
    block = mx.array([[tokens[-1], *[theirs.config.mask_token_id] * 7]])
    wanted = np.array(theirs(block, features[None], theirs.make_cache(), logits_start=1))

    session = ours.start()
    session.features.add([features])
    found = np.array(ours.forward([Asking(session, tokens, None)], 7)[1])
    listed = np.array(mx.load(str(trained / "dflash/shortlist/v1.safetensors"))["tokens"])
    np.testing.assert_allclose(found[:, listed], wanted[:, listed], atol=0.1 * wanted.std())
    assert np.isneginf(np.delete(found, listed, axis=1)).all()


def test_mlx_vlm_loads_the_mtp_head(trained):
    from mlx_vlm.speculative.drafters import load_drafter

    assert load_drafter(str(trained / "mtp"))[1] == "mtp"


def test_a_server_drafts_with_the_results_and_records_what_train_then_reads(
    tiny, train, trained, commands, tmp_path
):
    bodies = [
        json.loads(line) | {"model": "tiny-moe:no-think"} for line in commands.read_text().splitlines()[:3]
    ]
    config = f"""
        model = "{tiny.moe}"
        [models.tiny-moe]
        path = "{tiny.moe}"
        draft_model = ["{trained / "dflash"}", "{trained / "mtp"}"]
        record_requests = true
        [models.plain]
        path = "{tiny.moe}"
    """
    with serve(
        "--disable", "lookup", "--draft-tokens", 3, config=config, env={"PACELINE_HOME": tmp_path}
    ) as server:
        for body in bodies:
            drafted, plain = (
                server.http.post("/v1/chat/completions", json=body | more).json()
                for more in ({}, {"model": "plain:no-think"})
            )
            assert drafted["choices"] == plain["choices"]
            assert drafted["timings"]["engine"] == "dflash" and drafted["timings"]["draft_n_accepted"] > 4
    (recording,) = (tmp_path / "recordings").iterdir()
    assert (recording.name, stat.S_IMODE(recording.stat().st_mode)) == ("tiny-moe.jsonl", 0o600)
    train(tiny.moe, "mtp", tmp_path / "new", "--epochs", 1, home=tmp_path)
    assert result(tmp_path / "new")["answers"] == 2
    assert [score["thinking"] for score in result(tmp_path / "new")["scores"]] == [False]
    assert not list(tmp_path.glob("training/*/*/features*"))


def test_a_stopped_run_resumes_to_the_same_weights(tiny, train, refusal, commands, tmp_path, monkeypatch):
    flags = ("--data", commands, "--epochs", 1.5, *BRIEF)
    train(tiny.moe, "dflash", tmp_path / "whole", *flags)
    step = Learner.step

    def interrupted(self, batch, rate, number):
        if number == 2:
            signal.raise_signal(signal.SIGINT)
        return step(self, batch, rate, number)

    monkeypatch.setattr(Learner, "step", interrupted)
    assert "same command resumes" in train(tiny.moe, "dflash", tmp_path / "parted", *flags, code=130)
    assert "differs in --seed" in refusal(tiny.moe, "dflash", tmp_path / "parted", *flags, "--seed", 1)
    assert "not in this data" in refusal(tiny.moe, "dflash", tmp_path / "parted", *flags, "--limit", 2)
    assert "Resuming after step 2" in train(tiny.moe, "dflash", tmp_path / "parted", *flags)
    assert contents(tmp_path / "parted") == contents(tmp_path / "whole")


@pytest.mark.parametrize("kind", KINDS)
def test_fine_tuning_starts_where_the_drafter_was_and_says_when_it_gains_nothing(
    tiny, train, trained, commands, tmp_path, kind
):
    before = contents(trained / kind)
    flags = ("--data", commands, "--from", trained / kind, "--learning-rate", 1e-12, "--epochs", 0.1, *BRIEF)
    assert f"no better than {trained / kind}" in train(tiny.moe, kind, tmp_path, *flags)
    (score,), earlier = result(tmp_path)["scores"], result(trained / kind)["scores"][0]
    assert score["before"] == earlier["after"] == pytest.approx(score["after"], rel=0.05)
    assert contents(trained / kind) == before
    old, new = (
        mx.load(str(folder / "model.safetensors"))["fc.weight"] for folder in (trained / kind, tmp_path)
    )
    assert mx.allclose(old, new, rtol=0.01, atol=1e-5)


def test_a_quantised_head_keeps_its_routed_experts_and_its_whole_vocabulary(tiny, train, commands, tmp_path):
    start = tiny.mtp(tiny.moe)
    train(tiny.moe, "mtp", tmp_path, "--data", commands, "--from", start, "--epochs", 2, *BRIEF)
    old, new = (mx.load(str(folder / "model.safetensors")) for folder in (start, tmp_path))
    experts = [name for name in old if "switch_mlp" in name]
    assert experts and all(mx.array_equal(old[name], new[name]) for name in experts)
    assert new["fc.weight"].dtype == mx.bfloat16 and "quantization" in read_config(tmp_path)
    assert not (tmp_path / "shortlist").exists()


def test_a_run_can_start_from_the_head_inside_a_model(tiny, train, commands, tmp_path):
    model = shutil.copytree(tiny.moe, tmp_path / "model")
    head = mx.load(str(tiny.mtp(tiny.moe) / "model.safetensors"))
    mx.save_safetensors(
        str(model / "head.safetensors"), {f"language_model.mtp.{k}": v for k, v in head.items()}
    )
    train(tiny.moe, "mtp", tmp_path / "new", "--data", commands, "--from", model, "--epochs", 1, *BRIEF)
    assert Rig(tiny.moe, tmp_path / "new").ready.engine == "mtp"


def test_a_gguf_start_gives_a_drafter_that_z_labs_package_loads(tiny, train, commands, tmp_path, reference):
    start = write_gguf(tmp_path / "d.gguf", tiny.dflash(tiny.moe), gguf.GGMLQuantizationType.Q8_0)
    train(tiny.moe, "dflash", tmp_path / "new", "--data", commands, "--from", start, "--epochs", 1, *BRIEF)
    assert reference.load_draft(str(tmp_path / "new")).config.target_layer_ids == (0, 2)


def test_the_time_budget_covers_the_answers(tiny, train, refusal, commands, tmp_path, monkeypatch):
    """On a clock that gains a second each time it is read."""
    clock = SimpleNamespace(now=0)

    def monotonic():
        clock.now += 1
        return clock.now

    for module in ("paceline.cli.train", run.__name__):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=monotonic))
    flags = ("--data", commands, "--max-tokens", 4, "--epochs", 1000)
    options = {"home": tmp_path, "env": {"PACELINE_MAX_PARALLEL": "2", "PACELINE_DISABLE": "lookup"}}
    assert "Give more --minutes" in refusal(
        tiny.llama, "mtp", tmp_path / "o", *flags, "--minutes", 0.05, **options
    )
    clock.now = 0
    output = train(tiny.llama, "mtp", tmp_path / "o", *flags, "--minutes", 2, **options)
    assert "requests unanswered" in output
    assert 110 < clock.now < 130


def test_mistakes_are_named_before_anything_is_written(
    tiny, refusal, trained, commands, tmp_path, monkeypatch
):
    new, data = tmp_path / "new", ("--data", commands, "--limit", 2)
    start = ("--from", trained / "dflash")
    assert "into the drafter to start from" in refusal(tiny.moe, "dflash", trained / "dflash", *data, *start)
    assert "no unfinished run" in refusal(tiny.moe, "dflash", trained / "mtp", *data)
    assert "of the kind dflash" in refusal(tiny.moe, "mtp", new, *data, *start)
    assert "--layers applies" in refusal(tiny.moe, "dflash", new, *data, *start, "--layers", 3)
    second = write_dflash(tmp_path / "second", tiny.moe, second=True)
    assert "DFlash2" in refusal(tiny.moe, "dflash", new, *data, "--from", second)
    assert "record_requests" in refusal(tiny.moe, "dflash", new)
    assert "No such file" in refusal(tiny.moe, "dflash", new, "--data", tmp_path / "absent.jsonl")
    assert "memory budget is 1" in refusal(tiny.moe, "mtp", new, *data, env={"PACELINE_MEMORY_BYTES": "1GiB"})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    assert "has 1.0 MiB free" in refusal(tiny.moe, "dflash", new, *data)
    assert not new.exists()
