"""`paceline quantize` and `paceline eval --against`. The reference is mlx-lm's own loader and forward."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm import utils as lm
from mlx_lm.models.cache import make_prompt_cache

from paceline.cli.train_report import Display
from paceline.engines.backends.stock.block import widen_experts
from paceline.server.chat.recording import recording_path
from tests.cli.conftest import home, paceline  # noqa: F401
from tests.engines.harness import Rig, request
from tests.support import architectures, heads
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


def log_probabilities(folder, tokens, bits=None):
    model, _ = lm.load_model(folder)
    if bits:
        nn.quantize(model, 32, bits)
    model.set_dtype(mx.float32)
    widen_experts(model)
    logits = model(mx.array([tokens]), cache=make_prompt_cache(model))[0]
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True), np.float64)


def divergence(original, other, tokens, bits=None):
    """`bits` has the library round the other."""
    theirs, ours = log_probabilities(original, tokens), log_probabilities(other, tokens, bits)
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
    assert "no gradients" not in said and "which leaves the others 7." in said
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
    # The median, since a random router is often near a tie. The library's rounding takes 7 bits a weight.
    ours = divergence(folder, tmp_path / "out", list(range(30, 60)))
    assert np.median(ours) < np.median(divergence(folder, folder, list(range(30, 60)), bits=6))


def test_layers_that_read_anothers_cache_are_measured_as_served(run, tmp_path):
    from tokenizers import Tokenizer

    folder = shortened(architectures.write("gemma3n", tmp_path / "gemma", mx.bfloat16), tmp_path / "short")
    said = run("quantize", "--model", folder, "--output", "out", *QUICK)
    assert "no gradients" not in said
    # Only a forward without caches would read these.
    unused = [f"layers.{number}.self_attn.v_proj.weight" for number in (4, 5)]
    weights = {name: -x if name.endswith(tuple(unused)) else x for name, x in stored(folder).items()}
    other = made.save(shortened(folder, tmp_path / "other"), made.read_config(folder), weights)
    (tmp_path / "text.txt").write_text(TEXT)
    words = ("--against", folder, "--data", "text.txt", "--limit", 1, "--output", tmp_path)
    run("eval", "--model", other, "--model", "out", *words)
    same, small = results(tmp_path / "divergence.json")
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids[:48]
    assert same["kl"] == 0
    assert small["kl"] == pytest.approx(divergence(folder, tmp_path / "out", tokens)[1:].mean(), rel=0.25)


@pytest.mark.parametrize(
    ("family", "norm"), [("deepseek_v32", "input_layernorm"), ("deepseek_v3", "post_attention_layernorm")]
)
def test_a_norm_with_a_hidden_reader_is_not_rescaled(run, tmp_path, family, norm):
    """The indexer is idle on short prompts. The router is no layer, and large activations drown it."""
    changes = {"index_topk": 1024, "num_hidden_layers": 2, "moe_intermediate_size": 1024}
    folder = architectures.write(family, tmp_path / family, mx.bfloat16, **changes)
    folder = shortened(folder, tmp_path / "short")
    weights = stored(folder)
    weights["model.embed_tokens.weight"] *= 1000
    mx.eval(weights)
    made.save(folder, made.read_config(folder), weights)
    run("quantize", "--model", folder, "--output", "out", *QUICK)
    name, forms = f"model.layers.1.{norm}.weight", made.read_config(tmp_path / "out")["quantization"]
    assert mx.array_equal(stored(tmp_path / "out")[name], weights[name])
    if family == "deepseek_v3":
        assert forms["model.layers.1.self_attn.embed_q"]["bits"] == 8  # it is small, and has no gradient


def test_a_head_that_the_library_refuses_is_kept_apart(run, tmp_path):
    folder = shortened(heads.write_nextn(tmp_path, "deepseek_v3", mx.bfloat16), tmp_path / "short")
    run("quantize", "--model", folder, "--bits", 11, "--output", "out", *QUICK)
    lm.load_model(tmp_path / "out")
    assert Rig(tmp_path / "out", draft_tokens=2).run(request()).drafted("mtp")


def test_a_head_in_a_folder_and_an_untied_table_survive(run, uneven, tmp_path):
    config = made.read_config(uneven) | {"mtp_file": "extra/mtp.safetensors"}
    config.pop("tie_word_embeddings", None)
    (uneven / "config.json").write_text(json.dumps(config))
    (uneven / "extra").mkdir()
    mx.save_safetensors(str(uneven / config["mtp_file"]), {"mtp.norm.weight": mx.ones(64)})
    run("quantize", "--model", uneven, "--output", "out", *QUICK)
    assert "lm_head" in lm.load_model(tmp_path / "out")[0] and stored(tmp_path / "out/extra")


def test_a_recording_may_be_short_and_grow_while_a_run_is_stopped(run, uneven, tmp_path, monkeypatch):
    (recording := recording_path(tmp_path, "uneven")).parent.mkdir()
    recording.touch()
    words = ("quantize", "--model", uneven, *QUICK, "--output", "out")
    with monkeypatch.context() as patch:
        patch.setattr(Display, "advance", lambda display, *_: setattr(display, "stopping", True))
        assert "the recording is not used" in run(*words, status=130)
    recording.write_text(json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}]}))
    assert "Calibrating on the recording" in run(*words)


def test_rows_of_a_corpus_are_running_text(run, tiny, tmp_path):
    (tmp_path / "a.txt").write_text("\n\n".join([TEXT.strip()] * 2))
    rows = [{"text": text, "url": "x"} for text in (None, TEXT.strip(), "", TEXT.strip())]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "a.csv").write_text(f'id,Text\n1,"{TEXT}"\n2,"{TEXT}"\n')
    words = ("eval", "--model", tiny.llama, "--against", tiny.llama, "--quantize", 4, "--data")
    assert len({run(*words, name).partition("Against")[2] for name in ("a.txt", "a.jsonl", "a.csv")}) == 1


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
    (tmp_path / "unfinished").mkdir()  # the user's own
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
    assert "may be another model" in run(*against, tiny.moe, "--limit", 1)
    assert "--benchmark does not apply" in run(*against, tiny.llama, "--benchmark", "mmlu", status=2)
    assert "--kv-bits does not apply" in run(*against, tiny.llama, "--kv-bits", 4, status=2)
    assert "give --benchmark" in run("eval", "--model", tiny.llama, status=2)
