"""DSpark, speculators' DFlash, Gemma 4's assistants and GLM's and DeepSeek's heads, held to mlx-vlm's."""

import re

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model as load_lm
from mlx_vlm.speculative.drafters import dspark, gemma4_assistant, load_drafter
from mlx_vlm.speculative.drafters.glm4_moe_lite_mtp.split import split_glm4_moe_lite_mtp
from mlx_vlm.speculative.drafters.glm_moe_dsa_mtp.split import split_glm_moe_dsa_mtp
from mlx_vlm.utils import load_model

from paceline.engines.drafters.base import Asking
from paceline.engines.loop.state import SequenceState
from paceline.engines.models.base import Feed
from tests.engines.harness import Rig, prompt
from tests.engines.test_families import uncompiled as uncompiled
from tests.engines.test_pairing import assert_refused
from tests.support import checkpoints as made
from tests.support import heads

TOKENS, FEATURES = prompt(21), mx.random.normal((20, 192), key=mx.random.key(0))
STOCK = ["cpu-kernels"]
GGUF_ENDS = {"hidden_norm": "enc.output_norm", "confidence_head.proj": "conf_proj"}
GGUF_ENDS |= {f"markov_head.{name}": name for name in ("markov_w1", "markov_w2")}


def their_block(target, folder, **changes):
    """Gives the logits, the tokens and the confidences. mlx-vlm takes the layers' numbers as they stand."""
    config = made.read_config(folder) | {"aux_hidden_state_layer_ids": [0, 1, 3]}
    model, sample = dspark.Model(dspark.ModelConfig.from_dict(config)), heads.Greedy()
    model.load_weights(list(model.sanitize(heads.weights_of(folder) | changes).items()))
    model.bind(load_model(target))
    hidden, own = [], model._logits
    model._logits = lambda x: hidden.append(x) or own(x)
    tokens = model.draft_block(TOKENS[-1], FEATURES[None], model.make_cache(), 5, sample)
    return (
        np.stack(sample.seen),
        tokens[0].tolist(),
        model.confidence(hidden[0], mx.array(TOKENS[-1:]), tokens)[0],
    )


@pytest.mark.parametrize("anchor", [True, False])
def test_dspark(float32, tmp_path, anchor):
    folder = heads.write_block(tmp_path / "dspark", "vanilla", sample_from_anchor=anchor)
    metadata = {"target_layers": [1, 2, 4], "block_size": 5, "sample_from_anchor": anchor}
    metadata |= {"attention.sliding_window": 600, "attention.sliding_window_pattern": [True, False]}
    file = heads.as_gguf(
        folder, tmp_path / "d.gguf", "dflash", GGUF_ENDS, metadata | {"tokenizer.ggml.mask_token_id": 511}
    )
    logits, tokens, confidence = their_block(float32.llama, folder)
    for head in (folder, file):
        rig = Rig(float32.llama, head, off=STOCK)
        (ours,) = rig.engine.drafters
        assert (rig.ready.engine, ours.taps, ours.depth) == ("dspark", (0, 1, 3), 4 + anchor)
        (steps,), _ = ours.steps(heads.asking(rig, TOKENS, FEATURES), 4)
        np.testing.assert_allclose(
            np.concatenate([own for own, _ in steps])[:, heads.KEPT], logits, atol=2e-3
        )
        (proposal,) = ours.propose(heads.asking(rig, TOKENS, FEATURES), 4)
        assert proposal.tokens.tolist() == tokens
        np.testing.assert_allclose(proposal.confidence, confidence, atol=1e-3)


@pytest.mark.parametrize("kind", ["gated", "rnn"])
def test_dsparks_other_corrections_follow_speculators_formulas(float32, tmp_path, kind):
    """mlx-vlm lacks these, so they are worked out here on the hidden states of its block."""
    folder, plain = heads.write_block(tmp_path / kind, kind), heads.write_block(tmp_path / "plain", "vanilla")
    weights = heads.weights_of(folder)
    config = made.read_config(plain) | {"aux_hidden_state_layer_ids": [0, 1, 3]}
    model, seen = dspark.Model(dspark.ModelConfig.from_dict(config)), []
    model.load_weights(
        list(model.sanitize({name: weights[name] for name in heads.weights_of(plain)}).items())
    )
    model.bind(load_model(float32.llama))
    logits = model._logits
    model._logits = lambda x: seen.append(x) or logits(x)
    model.draft_block(TOKENS[-1], FEATURES[None], model.make_cache(), 5, heads.Greedy())

    def layer(name, *parts):
        stem = f"markov_head.{name}"
        return weights[f"{stem}.weight"] @ mx.concatenate(parts) + weights.get(f"{stem}.bias", 0)

    rig = Rig(float32.llama, folder, off=STOCK)
    (steps,), _ = rig.engine.drafters[0].steps(heads.asking(rig, TOKENS, FEATURES), 4)
    token, state = TOKENS[-1], mx.zeros(32)
    for hidden, (ours, picked) in zip(seen[0][0], steps, strict=True):
        row = weights["markov_head.markov_w1.weight"][token]
        if kind == "gated":
            row = row * mx.sigmoid(layer("gate_proj", hidden, row))
        else:
            gate, new, out = mx.split(layer("joint_proj", state, row, hidden), 3)
            state, row = mx.sigmoid(gate) * state + (1 - mx.sigmoid(gate)) * mx.tanh(new), mx.tanh(out)
        expected, token = weights["lm_head.weight"] @ hidden + layer("markov_w2", row), picked.item()
        np.testing.assert_allclose(np.array(ours)[0, heads.KEPT], expected, atol=2e-3)


def test_dflash_in_speculators_layout_is_dspark_without_its_correction(float32, tmp_path):
    spark = heads.write_block(
        tmp_path / "dspark", "vanilla", sample_from_anchor=False, sliding_window_non_causal=True
    )
    expected = their_block(float32.llama, spark, **{"markov_head.markov_w2.weight": mx.zeros((256, 32))})[0]
    rig = Rig(
        float32.llama, heads.write_block(tmp_path / "dflash", sliding_window_non_causal=True), off=STOCK
    )
    logits = rig.engine.drafters[0].forward(heads.asking(rig, TOKENS, FEATURES), 4)[1]
    assert rig.ready.engine == "dflash"
    np.testing.assert_allclose(np.array(logits)[:, heads.KEPT], expected, atol=2e-3)


def assistants_logits(rig):
    """After the target itself has read the tokens."""
    engine = rig.engine
    state = SequenceState(engine.target, engine.drafters)
    taps = engine.target.forward([Feed(state.target, mx.array(TOKENS[:-1]), 0, 0)], engine.taps).taps
    state.observe(taps, 0, 20)
    asking = Asking(state.sessions["mtp"], *heads.asking(rig, TOKENS, FEATURES)[0][1:])
    return np.concatenate([logits for logits, _ in engine.drafters[0].steps([asking], 3)[0]])


@pytest.mark.parametrize("clusters", [False, True])
def test_gemmas_assistant(tmp_path, clusters):
    target, folder = heads.write_assistant(tmp_path, use_ordered_embeddings=clusters)
    gemma, sample = load_lm(target)[0], heads.Greedy()
    hidden = gemma.model(mx.array([TOKENS[:-1]]), cache=(caches := make_prompt_cache(gemma)))
    window = [x[:, :, -8:] for x in (caches[2].keys, caches[2].values)]
    theirs = gemma4_assistant.Model(gemma4_assistant.ModelConfig.from_dict(made.read_config(folder)))
    theirs.load_weights(list(theirs.sanitize(heads.weights_of(folder)).items()))
    theirs.config.text_config.sliding_window = 99  # they are cut to the window already
    theirs.bind(gemma).set_shared_kv(
        {
            "sliding_attention": window,
            "full_attention": [x[:, :, :20] for x in (caches[3].keys, caches[3].values)],
        },
        20,  # the last token's position, as in transformers; mlx-vlm's own loop passes one less
    )
    theirs.draft_block(TOKENS[-1], hidden[:, -1:], None, 4, sample)

    ours, expected = assistants_logits(Rig(target, folder, off=STOCK)), np.stack(sample.seen)
    scored = np.isfinite(ours)
    assert scored.sum() == 3 * (128 if clusters else 512)
    np.testing.assert_allclose(ours[scored], expected[scored], atol=5e-3)
    assert np.median(abs(assistants_logits(Rig(target, folder))[0][scored[0]] - expected[0][scored[0]])) < 0.1


def test_an_assistant_in_llama_cpps_file(tmp_path):
    target, folder = heads.write_assistant(tmp_path)
    names = heads.GGUF_LAYER | {
        "post_attention_layernorm": "post_attention_norm",
        "layer_scalar": "layer_output_scale",
    }
    names |= {"pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm"}
    names |= {"model.embed_tokens": "token_embd", "model.norm": "output_norm"}
    tensors = {"rope_freqs.weight": np.array([1] * 16 + [1e30] * 16, np.float32)}
    for name, array in heads.weights_of(folder).items():
        index, own = re.fullmatch(r"(?:model\.layers\.(\d)\.)?(.*?)(?:\.weight)?", name).groups()
        tensors[f"blk.{index}." * bool(index) + names.get(own, f"nextn.{own}") + ".weight"] = array
    attention = {"head_count": 4, "head_count_kv": [2, 1], "key_length": 64, "key_length_swa": 32}
    attention |= {
        "layer_norm_rms_epsilon": 1e-3,
        "sliding_window": 8,
        "sliding_window_pattern": [True, False],
    }
    metadata = {
        "block_count": 2,
        "nextn_predict_layers": 2,
        "context_length": 4096,
        "feed_forward_length": 128,
    }
    metadata |= {
        "embedding_length": 32,
        "embedding_length_out": 64,
        "rope.freq_base": 700.0,
        "rope.freq_base_swa": 90.0,
    }
    metadata |= {f"attention.{key}": value for key, value in attention.items()}
    file = heads.write_gguf(tmp_path / "mtp-gemma.gguf", "gemma4-assistant", metadata, tensors)
    np.testing.assert_allclose(*(assistants_logits(Rig(target, one)) for one in (file, folder)), atol=1e-4)


def test_an_assistant_needs_the_keys_that_it_was_made_for(tiny, tmp_path):
    assert_refused(tiny.llama, heads.write_assistant(tmp_path)[1], "keys of a sliding_attention layer")


def test_glms_head_inside_the_model_and_split_off(tmp_path):
    model = heads.write_nextn(tmp_path, "glm_moe_dsa")
    apart = split_glm_moe_dsa_mtp(str(model), str(tmp_path / "apart"))
    theirs, sample, hidden = load_drafter(str(apart))[0], heads.Greedy(), FEATURES[:, :64]
    theirs.reset(load_lm(model)[0])
    theirs.prefill_from_target_hidden(mx.array([TOKENS[:-1]]), hidden[None], TOKENS[-1], sample)
    theirs.draft_block(TOKENS[-1], hidden[None, -1:], None, 4, sample)
    for rig in (Rig(model, off=STOCK), Rig(model, apart, off=STOCK)):
        assert (rig.ready.engine, rig.ready.fallbacks) == ("mtp", ())
        np.testing.assert_allclose(heads.logits_of(rig, TOKENS, hidden), np.stack(sample.seen), atol=5e-3)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "glm4_moe_lite"])
def test_a_head_is_the_librarys_own_layer_between_its_norms(tmp_path, family):
    """mlx-vlm has no head for these, so the layer is the last of a model that is one deeper."""
    model, hidden = heads.write_nextn(tmp_path, family), FEATURES[:, :64]
    deeper, weights = load_lm(tmp_path / "deeper")[0], heads.weights_of(model)

    def norm(name, x):
        return mx.fast.rms_norm(x, weights[f"model.layers.2.{name}.weight"], 1e-3)

    x = mx.concatenate(
        [norm("enorm", deeper.model.embed_tokens(mx.array(TOKENS[1:]))), norm("hnorm", hidden)], 1
    )
    mask = nn.MultiHeadAttention.create_additive_causal_mask(20) == 0
    x = deeper.layers[2]((x @ weights["model.layers.2.eh_proj.weight"].T)[None], mask)
    expected = deeper.lm_head(norm("shared_head.norm", x))[0, -1]
    np.testing.assert_allclose(heads.logits_of(Rig(model, off=STOCK), TOKENS, hidden)[0], expected, atol=5e-3)
    if family == "glm4_moe_lite":  # split off, it is in 16 bits
        rig = Rig(model, split_glm4_moe_lite_mtp(str(model), str(tmp_path / "apart")))
        assert rig.engine.drafters[0].name == "apart"
        assert np.median(abs(heads.logits_of(rig, TOKENS, hidden)[0] - np.array(expected))) < 0.1
