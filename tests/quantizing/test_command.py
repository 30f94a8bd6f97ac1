"""`paceline quantize` and `paceline eval --against`. The reference is mlx-lm's own loader and forward."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import utils as lm

from paceline.cli.train_report import Display
from paceline.engines.backends.stock.block import widen_experts
from tests.cli.conftest import home, paceline  # noqa: F401
from tests.engines.harness import Rig, request
from tests.support import architectures
from tests.support import checkpoints as made

QUICK = ("--minutes", "0.0001")
TEXT = "The quick brown fox, who is 12 years old, jumps over the lazy dog's back. " * 3


@pytest.fixture
def run(paceline):  # noqa: F811
    def call(*words, status=0):
        result = paceline(*words)
        assert (result.status or 0) == status, result.said
        return result.said

    return call


def shortened(folder, copy):
    """Sequences are as long as the context allows."""
    shutil.copytree(folder, copy)
    config = made.read_config(copy)
    config.get("text_config", config)["max_position_embeddings"] = 48
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def stored(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in mx.load(str(file)).items()}


def log_probabilities(folder, tokens):
    model, _ = lm.load_model(folder)
    model.set_dtype(mx.float32)
    widen_experts(model)
    logits = model(mx.array([tokens]))[0]
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True), np.float64)


def divergence(original, other, tokens):
    theirs, ours = (log_probabilities(folder, tokens) for folder in (original, other))
    return (np.exp(theirs) * (theirs - ours)).sum(axis=1)


def results(file):
    return json.loads(file.read_text())["results"]


@pytest.fixture
def uneven(tiny, tmp_path):
    """A Llama with a few large channels, and whose last MLP hardly counts."""
    folder = shortened(tiny.llama, tmp_path / "uneven")
    weights = stored(folder)
    for name in weights:
        if name.endswith("layernorm.weight"):
            weights[name] = weights[name] * mx.where(mx.arange(64) % 16, 0.5, 3).astype(mx.bfloat16)
    weights["model.layers.3.mlp.down_proj.weight"] *= 0.02
    mx.eval(weights)
    return made.save(folder, made.read_config(folder), weights)


def test_the_result_is_an_mlx_checkpoint_of_that_size_and_beats_plain_rounding(run, uneven, tmp_path):
    from tokenizers import Tokenizer

    out = tmp_path / "out"
    said = run("quantize", "--model", uneven, "--bits", 4.6, "--output", out)
    assert "plain rounding to 4 bits in groups of 64" in said and not (out / "unfinished").exists()
    bits = 8 * sum(x.nbytes for x in stored(out).values()) / sum(x.size for x in stored(uneven).values())
    ours, plain = results(out / "quantization.json")
    assert 4.5 < bits <= 4.6 and ours["bits"] == pytest.approx(bits)
    assert ours["kl"] < 0.5 * plain["kl"] and ours["agreement"] > plain["agreement"]
    forms = made.read_config(out)["quantization"]
    assert forms["model.layers.3.mlp.up_proj"]["bits"] < forms["model.layers.0.mlp.up_proj"]["bits"]
    norm = "model.layers.0.input_layernorm.weight"
    ratios = np.array((stored(uneven)[norm] / stored(out)[norm]).astype(mx.float32))
    assert ratios[::16].min() > 1.2 * np.median(ratios)  # the large channels were scaled down

    tokenizer = Tokenizer.from_file(str(uneven / "tokenizer.json"))
    tokens = tokenizer.encode(TEXT).ids[:48]
    (tmp_path / "text.txt").write_text(TEXT)
    words = ("--against", uneven, "--data", tmp_path / "text.txt", "--limit", 1, "--output", tmp_path)
    run("eval", "--model", out, "--model", uneven, *words)
    small, same = results(tmp_path / "divergence.json")
    assert small["kl"] == pytest.approx(divergence(uneven, out, tokens)[1:].mean(), rel=0.25)
    assert (same["kl"], same["agreement"], same["bits"], same["tokens"]) == (0, 1, 16, 47)
    run("eval", "--model", uneven, "--quantize", 4, *words)
    assert results(tmp_path / "divergence.json")[0]["kl"] > small["kl"]


def test_a_stopped_run_resumes_to_the_same_bytes(run, uneven, tmp_path, monkeypatch):
    words = ("quantize", "--model", uneven, *QUICK, "--output")
    run(*words, tmp_path / "whole")
    advance = Display.advance

    def stop_midway(display, stage, share, detail=""):
        advance(display, stage, share, detail)
        display.stopping = detail == "layer 3"

    with monkeypatch.context() as patch:
        patch.setattr(Display, "advance", stop_midway)
        assert "The same command resumes" in run(*words, tmp_path / "parts", status=130)
    assert "differs in --bits" in run(*words, tmp_path / "parts", "--bits", 5, status=2)
    _, spoilt = sorted((tmp_path / "parts/unfinished").glob("layer*"))
    spoilt.write_bytes(spoilt.read_bytes()[:-100])
    assert "Resuming" in run(*words, tmp_path / "parts")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "parts")}) == 1


def test_experts_a_recurrence_a_tower_and_a_head(run, tiny, tmp_path):
    text = made.HYBRID | made.EXPERTS | {"num_hidden_layers": 2, "max_position_embeddings": 48}
    config = made.qwen3_5_config("qwen3_5_moe", text | {"layer_types": text["layer_types"][:2]})
    weights = made.random_weights(made.shapes_of(made.library_model(config)), mx.bfloat16)
    folder = tiny._target("whole-moe", config, weights)
    head = {f"language_model.mtp.{name}": x for name, x in stored(tiny.mtp(folder)).items()}
    made.save(folder, config, weights | head)
    said = run("quantize", "--model", folder, "--bits", 11, "--output", tmp_path / "out", *QUICK)
    assert "no gradients" not in said
    now, forms = stored(tmp_path / "out"), made.read_config(tmp_path / "out")["quantization"]
    assert all(
        mx.array_equal(x, now[name])
        for name, x in (weights | head).items()
        if "vision" in name or "mtp" in name
    )
    assert forms["language_model.model.layers.0.mlp.gate"]["bits"] == 8
    assert "language_model.model.layers.1.mlp.switch_mlp.down_proj" in forms
    assert np.median(divergence(folder, tmp_path / "out", list(range(30, 60)))) < 0.05
    rig = Rig(tmp_path / "out", draft_tokens=2)
    assert not rig.ready.fallbacks and rig.engine.target.vision and rig.run(request()).drafted("mtp")


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "deepseek_v3", "lfm2", "gpt2"])
def test_other_families(run, tmp_path, family):
    folder = architectures.write(family, tmp_path / family, mx.bfloat16)
    folder = shortened(folder, tmp_path / "short")
    said = run("quantize", "--model", folder, "--bits", 7.5, "--output", tmp_path / "out", *QUICK)
    assert "no gradients" not in said
    # The median, since a random router is often near a tie.
    assert np.median(divergence(folder, tmp_path / "out", list(range(30, 60)))) < 0.02


def test_the_users_data_is_used_and_a_part_held_out(run, uneven, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": f"{number}: light {number**3}"}]} for number in range(40)
    ]
    (tmp_path / "asked.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = ("quantize", "--model", uneven, *QUICK, "--output")
    run(*words, tmp_path / "usual")
    run(*words, tmp_path / "own", "--data", tmp_path / "asked.jsonl")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("usual", "own")}) == 2
    assert len({results(tmp_path / name / "quantization.json")[1]["kl"] for name in ("usual", "own")}) == 2


def test_mistakes_are_named_and_leave_nothing(run, tiny, tmp_path, smol):
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "bad.jsonl").write_text('{"messages": 3}')
    for words, message in [
        (("--bits", 1.5), "--bits must be from 2."),
        (("--bits", 12), "--bits must be from 2."),
        (("--bits", "nan"), "more than 0"),
        (("--data", "empty.txt"), "empty.txt holds no text"),
        (("--data", "absent.txt"), "No such file"),
        (("--data", "bad.jsonl"), "line 1"),
        (("--model", tiny.moe), "quantised already"),
        (("--model", tiny.dflash(tiny.llama)), "is a DFlash drafter"),
        (("--output", tiny.llama / "inside"), "would write into the model"),
        (("--output", tmp_path), "is no unfinished run"),
    ]:
        assert message in run("quantize", "--model", tiny.llama, "--output", "out", *words, status=2)
        assert not (tmp_path / "out").exists()
    against = ("eval", "--model", tiny.llama, "--against")
    assert "another tokenizer" in run(*against, smol, status=2)
    assert "--benchmark does not apply" in run(*against, tiny.llama, "--benchmark", "mmlu", status=2)
    assert "--kv-bits does not apply" in run(*against, tiny.llama, "--kv-bits", 4, status=2)
    assert "give --benchmark" in run("eval", "--model", tiny.llama, status=2)
