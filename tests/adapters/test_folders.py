"""What is refused or remarked on for what an adapter's folder holds."""

import json

import numpy as np
import pytest

from paceline.config.adapters import adapter_bytes
from paceline.config.checkpoint import read_checkpoint
from paceline.config.errors import CheckpointError
from paceline.engines.backends.stock import StockBackend
from paceline.engines.models.loading import load_target
from paceline.engines.models.lora.text import unread_text
from tests.adapters.writing import save, spec

PEFT = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "alora_invocation_tokens": None, "use_qalora": False}
UP = "base_model.model.model.layers.0.mlp.up_proj"


def pair(name=UP, width=64):
    return {f"{name}.lora_A.weight": np.ones((4, width)), f"{name}.lora_B.weight": np.ones((128, 4))}


@pytest.mark.parametrize(
    ("config", "tensors", "reason"),
    [
        (PEFT | {"peft_type": "IA3"}, pair(), "peft_type is IA3"),
        (PEFT | {"task_type": "SEQ_CLS"}, pair(), "task_type"),
        (PEFT | {"init_lora_weights": "pissa"}, pair(), "init_lora_weights=pissa"),
        (PEFT | {"trainable_token_indices": [0]}, pair(), "trainable_token_indices"),
        (PEFT | {"a_newer_variant": True}, pair(), "a_newer_variant"),
        (PEFT | {"use_dora": True}, pair(), "DoRA"),
        (PEFT | {"r": 8}, pair(), "rank of 8"),
        (PEFT | {"lora_alpha": "8"}, pair(), "no number for lora_alpha"),
        (PEFT | {"rank_pattern": {"(": 1}}, pair(), "rank_pattern"),
        (PEFT, pair() | {"model.norm.weight": np.ones(64)}, "model.norm .modules_to_save"),
        (PEFT, pair() | {f"{UP}.lora_E": np.ones(4)}, "lora_E"),
        (PEFT, dict([pair().popitem()]), "lacks one"),
        (PEFT, {}, "no tensors"),
        (PEFT, pair(width=96), "another model.*128 by 96"),
        (PEFT, pair(UP.replace(".0.", ".9.")), "another model.*has 4 layers"),
        ({"fine_tune_type": "full"}, pair(), "fine_tune_type is full"),
        ({"lora_parameters": {"rank": 4, "alpha": 8}}, pair(), "lora_parameters.scale"),
    ],
)
def test_what_cannot_be_served_is_named(tiny, tmp_path, config, tensors, reason):
    with pytest.raises(CheckpointError, match=reason):
        adapter_bytes(save(tmp_path / "a", config, tensors), read_checkpoint(tiny.llama))


def test_a_folder_that_is_no_adapter(tiny, tmp_path):
    model, folder = read_checkpoint(tiny.llama), save(tmp_path / "a", PEFT, pair())
    assert adapter_bytes(folder, model) == 4 * (32 * 64 + 4 * 128)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    for path, reason in ((folder, "pickle"), (tmp_path / "b", "no such"), (tiny.llama, "no adapter_config")):
        with pytest.raises(CheckpointError, match=reason):
            adapter_bytes(path, model)


def test_a_tokenizer_or_template_that_differs_is_named(tiny, tmp_path):
    folder, said = save(tmp_path / "a", PEFT, pair()), []
    assert unread_text(folder, tiny.llama) == []
    for file in (*tiny.llama.glob("tokenizer*.json"), *tiny.llama.glob("*.jinja")):
        (folder / file.name).write_text(file.read_text() + "\n")
    assert unread_text(folder, tiny.llama) == []

    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<stop>"}}')
    assert "ends an answer with '<stop>'" in unread_text(folder, tiny.llama)[0]
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["added_tokens"].append({"id": 9999, "content": "<ahoy>"})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    load_target(tiny.llama, StockBackend(), adapters=[spec(folder)], warn=said.append)
    assert "adapter a comes with another chat template" in said[0] and "it adds '<ahoy>'" in said[1]

    (folder / "tokenizer.json").write_text("{")
    assert "cannot be compared" in unread_text(folder, tiny.llama)[1]


def test_a_dora_of_an_earlier_mlx_lm(tiny, tmp_path):
    config = {"use_dora": True, "lora_parameters": {"rank": 4, "scale": 10}}
    shapes = {"lora_a": (64, 4), "lora_b": (4, 128), "m": 128}
    tensors = {f"model.layers.0.mlp.up_proj.{end}": np.ones(shape) for end, shape in shapes.items()}
    assert adapter_bytes(save(tmp_path / "a", config, tensors), read_checkpoint(tiny.llama))
