"""An adapter's logits are the merged model's, and its neighbours' are as they would be alone."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import load, lora
from mlx_lm.models import llama

from paceline.config.adapters import adapter_bytes
from paceline.config.checkpoint import read_checkpoint
from paceline.engines.backends.choice import choose_backend
from paceline.engines.backends.stock import StockBackend
from paceline.engines.models.base import LoadError
from paceline.engines.models.loading import load_target
from tests.adapters.writing import expected, rewrite, save, served, spec, write_mlx, write_peft
from tests.support import architectures
from tests.support.small_gguf import write_gguf
from tests.support.sweep import errors

KERNELS = 0.2  # on quantised weights they round their inputs, which alone gives about 0.1


def on_cpu():
    return choose_backend(kernels=True, threads=1, warn=print)


def check(base, folder, merged, backend=None, tolerance=2e-3, **options):
    target = load_target(base, backend or StockBackend(), adapters=[spec(folder)], images=False, **options)
    own, plain, again = served(target, folder.name, None, folder.name)
    right = expected(merged)
    assert np.median(errors(own, right)) < tolerance and np.median(errors(again, right)) < tolerance
    assert backend or max(errors(own, right).max(), errors(again, right).max()) < tolerance
    assert np.median(errors(plain, right)) > 4 * max(tolerance, 0.02)
    return target


@pytest.fixture
def base(tmp_path):
    return architectures.write("llama", tmp_path / "base", attention_bias=True, mlp_bias=True)


@pytest.mark.parametrize("family", ["qwen3_next", "mamba"])
def test_an_adapter_of_mlx_lm_on_every_kind_of_layer(tmp_path, family):
    base = architectures.write(family, tmp_path / "base")
    target = check(base, tmp_path / "a", merged := write_mlx(tmp_path / "a", base, ends=True))
    [plain] = served(target, None)
    target.stacking = True  # as on a GPU
    own, beside = served(target, "a", None)
    assert errors(own, expected(merged)).max() < 2e-3 and errors(beside, plain).max() < 2e-3


@pytest.mark.parametrize("dora", [False, True])
def test_mlx_lm_changes_a_tied_head_with_its_table(tmp_path, dora):
    base = architectures.write("llama", tmp_path / "base", tie_word_embeddings=True)
    check(base, tmp_path / "a", write_mlx(tmp_path / "a", base, ends=True, dora=dora))


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_an_adapter_from_the_trainer_of_mlx_lm(float32, tmp_path, monkeypatch, kind):
    for name in ("train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text('{"text": "The sea is wide."}\n')
    flags = f"--train --iters 5 --batch-size 1 --num-layers 2 --learning-rate 3e-3 --fine-tune-type {kind}"
    places = ["--model", float32.llama, "--data", tmp_path, "--adapter-path", tmp_path / "a"]
    monkeypatch.setattr("sys.argv", ["lora", *flags.split(), *map(str, places)])
    lora.main()
    check(float32.llama, tmp_path / "a", load(str(float32.llama), adapter_path=str(tmp_path / "a"))[0])


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", ["llama", "moe", "gemma3_text"])
def test_on_the_kernels_no_row_depends_on_its_neighbours(tiny, tmp_path, name):
    """The first two are fused whole, and the last has its MLPs fused."""
    base = getattr(tiny, name, None) or architectures.write(name, tmp_path / "base")
    merged = write_mlx(tmp_path / "a", base, ends=True)
    write_mlx(tmp_path / "b", base, layers=1, seed=1)
    target = load_target(base, on_cpu(), adapters=[spec(tmp_path / one) for one in "ab"], images=False)
    mixed = served(target, "a", None, "b", "a", None)
    [plain], [a], [b] = (
        served(load_target(base, on_cpu(), images=False), None),
        *(served(target, one) for one in "ab"),
    )
    assert all(map(np.array_equal, mixed, (a, plain, b, a, plain)))
    assert np.median(errors(a, expected(merged))) < KERNELS < np.median(errors(plain, expected(merged))) / 4
    assert np.median(errors(b, plain)) > 0.01


PEFT = {
    "patterns": {
        "rank_pattern": {"q_proj": 2, r"mlp\.up_.*": 8, "proj": 99},
        "alpha_pattern": {"q_proj": 1, "v_proj": 32},
        "scales": {"q_proj": (2, 0.5), "up_proj": (8, 1), "v_proj": (4, 8)},
    },
    "rslora": {"use_rslora": True, "lora_alpha": 4},
    "dora": {"use_dora": True, "bias": "lora_only"},
    "biases": {"bias": "lora_only", "lora_bias": True},
    "ends": {"targets": "embed_tokens|lm_head"},
    "saved": {"targets": "q_proj", "modules_to_save": ["embed_tokens", "lm_head"]},
}


@pytest.mark.parametrize("case", PEFT)
def test_the_settings_of_peft(tmp_path, case):
    base = architectures.write(
        "llama", tmp_path / "base", attention_bias=True, mlp_bias=True, tie_word_embeddings=False
    )
    target = check(base, tmp_path / "a", write_peft(tmp_path / "a", base, **PEFT[case]))
    planned = adapter_bytes(tmp_path / "a", read_checkpoint(base))
    assert 0 < target.adapters["a"].nbytes <= planned


def test_peft_changes_a_tied_table_and_head_apart(tmp_path):
    tied = architectures.write("llama", tmp_path / "tied", tie_word_embeddings=True)
    untied = architectures.write("llama", tmp_path / "untied", tie_word_embeddings=False)
    weights = mx.load(str(tied / "model.safetensors"))
    rewrite(untied, weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    for name, targets in {"table": "embed_tokens", "both": "embed_tokens|lm_head"}.items():
        check(tied, tmp_path / name, write_peft(tmp_path / name, untied, targets))


def _unstacked(weights):
    for name in [name for name in weights if "switch_mlp" in name]:
        start, _, end = name.partition("switch_mlp")
        end = end.replace("gate_proj", "w1").replace("down_proj", "w2").replace("up_proj", "w3")
        weights |= {f"{start}experts.{index}{end}": one for index, one in enumerate(weights.pop(name))}
    return weights


def _latent(weights):
    for name in [name for name in weights if "embed_q" in name]:
        keys, values = weights.pop(name).swapaxes(1, 2), weights.pop(name.replace("embed_q", "unembed_out"))
        weights[name.replace("embed_q", "kv_b_proj")] = mx.concatenate([keys, values], axis=1).flatten(0, 1)
    return weights


def _conv1d(weights):
    return {name: one.T if ".c_" in name else one for name, one in weights.items()}


LAYOUTS = {
    "gemma3": (dict, {"targets": "language_model.*proj"}),
    "mixtral": (_unstacked, {"targets": r"\.w\d$"}),
    "deepseek_v3": (_latent, {"targets": "kv_b_proj"}),
    "gpt2": (_conv1d, {"targets": r"\.c_", "fan_in_fan_out": True}),
}


@pytest.mark.parametrize("family", LAYOUTS)
def test_peft_follows_what_the_library_stacks_splits_and_turns(tmp_path, family):
    base, (undo, settings) = architectures.write(family, tmp_path / "base"), LAYOUTS[family]
    weights = mx.load(str(base / "model.safetensors"))
    rewrite(
        base, undo({name.removeprefix("model." * (family == "gpt2")): one for name, one in weights.items()})
    )
    merged, file = write_peft(tmp_path / "a", base, **settings), tmp_path / "a/adapter_config.json"
    config = json.loads(file.read_text())  # PEFT itself overrules this key
    file.write_text(json.dumps(config | {"fan_in_fan_out": not config.get("fan_in_fan_out")}))
    check(base, tmp_path / "a", merged)


def test_peft_follows_what_the_library_fuses_and_scales(base, tmp_path, monkeypatch):
    def fusing(_, weights):
        for name in [name for name in weights if name.endswith("left.weight")]:
            halves = [0.5 * weights.pop(name.replace("left", "right")), weights.pop(name)]
            weights[name.replace("left", "up_proj")] = mx.concatenate(halves)
        return weights

    monkeypatch.setattr(llama.Model, "sanitize", fusing)
    weights = mx.load(str(base / "model.safetensors"))
    for name in [name for name in weights if name.endswith("up_proj.weight")]:
        sides = (name.replace("up_proj", side) for side in ("left", "right"))
        weights |= dict(zip(sides, mx.split(weights.pop(name), 2), strict=True))
    rewrite(base, weights)
    check(base, tmp_path / "a", write_peft(tmp_path / "a", base, r"left|0\.mlp\.right"))


def test_quantize_at_load(base, tmp_path):
    check(base, tmp_path / "a", write_mlx(tmp_path / "a", base, dora=True), on_cpu(), KERNELS, bits=8)


def test_a_gguf_base(tmp_path):
    import gguf

    file, weights = write_gguf(tmp_path / "small.gguf"), {}
    names = {
        "token_embd": "embed_tokens",
        "output_norm": "norm",
        "blk.0": "layers.0",
        "attn_norm": "input_layernorm",
    }
    names |= {"ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"}
    names |= {f"attn_{one}.": f"self_attn.{one}_proj." for one in "qkv"}
    names |= {f"ffn_{one}": f"mlp.{one}_proj" for one in ("gate", "up", "down")}
    for tensor in gguf.GGUFReader(file).tensors:
        name, weight = tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type)
        if "attn_q" in name or "attn_k" in name:  # llama.cpp interleaves the halves of each head
            weight = weight.reshape(2, -1, 2, len(weight)).swapaxes(1, 2).reshape(weight.shape)
        for theirs, ours in names.items():
            name = name.replace(theirs, ours)
        weights[f"model.{name}"] = weight
    (base := tmp_path / "base").mkdir()
    (base / "config.json").write_text(json.dumps(read_checkpoint(file).config))
    rewrite(base, weights)
    check(file, tmp_path / "a", write_peft(tmp_path / "a", base), on_cpu(), KERNELS)
    assert adapter_bytes(tmp_path / "a", read_checkpoint(file)) > 0


def test_in_lockstep(base, tmp_path, monkeypatch):
    def counting(model, tokens, cache=None, *rest):
        places = cache[0].offset + mx.arange(tokens.shape[1]).reshape(tokens.shape[1], 1)
        return call(model, tokens, cache, *rest) * (1 + 0.01 * places)

    call = llama.LlamaModel.__call__
    monkeypatch.setattr(llama.LlamaModel, "__call__", counting)
    assert check(base, tmp_path / "a", write_mlx(tmp_path / "a", base, ends=True)).lockstep


def test_rows_that_cannot_be_told_apart_take_separate_passes(base, tmp_path, monkeypatch):
    call, notes = llama.MLP.__call__, []
    monkeypatch.setattr(llama.MLP, "__call__", lambda mlp, x: call(mlp, x[None, None, None])[0, 0, 0])
    check(base, tmp_path / "a", write_mlx(tmp_path / "a", base), warn=notes.append)
    assert len(notes) == 1 and "different adapters" in notes[0]


def test_a_layer_that_is_read_and_never_called_is_refused(base, tmp_path, monkeypatch):
    monkeypatch.setattr(llama.MLP, "__call__", lambda mlp, x: mlp.down_proj(x @ mlp.up_proj.weight.T))
    write_peft(tmp_path / "a", base, "up_proj")
    with pytest.raises(LoadError, match="up_proj, which this architecture does not run"):
        load_target(base, StockBackend(), adapters=[spec(tmp_path / "a")])


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("vision_tower.q_proj", 1, "no place for its vision_tower.q_proj"),
        ("model.layers.0.mlp.up_proj", 1, "is 7 by 5"),
        ("model.layers.0.mlp.up_proj", np.nan, "NaNs"),
        ("model.layers.0.input_layernorm", 1, "RMSNorm. take no adapter"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(base, tmp_path, name, value, reason):
    tensors = {f"{name}.lora_A.weight": np.ones((4, 5)), f"{name}.lora_B.weight": np.full((7, 4), value)}
    folder = save(tmp_path / "a", {"peft_type": "LORA", "r": 4, "lora_alpha": 8}, tensors)
    with pytest.raises(LoadError, match=reason):
        load_target(base, StockBackend(), adapters=[spec(folder)])
