"""What is said of a GGUF file before it is loaded."""

import random
import shutil

import numpy as np
import pytest

from paceline.config.checkpoint import CheckpointError, read_checkpoint
from paceline.config.files import stamp
from paceline.config.footprint import footprint
from paceline.config.gguf import model as gguf_model
from paceline.config.gguf.header import Header, read_header
from paceline.config.gguf.types import BY_NAME
from paceline.config.settings import ModelOptions
from paceline.engines.backends.stock import StockBackend
from paceline.engines.models.base import LoadError
from paceline.engines.models.identity import checkpoint_identity
from paceline.engines.models.loading import load_target
from tests.gguf.conversions import CASES, DRAFTED, converted
from tests.gguf.editing import Copy


@pytest.fixture
def change(monkeypatch):
    """Has a file's header read with other keys and tensors. None removes one."""

    def changed(path, keys=(), tensors=()):
        header = read_header(path)
        parts = (header.metadata | dict(keys), header.tensors | dict(tensors))
        header = Header(header.files, *({k: v for k, v in part.items() if v is not None} for part in parts))
        monkeypatch.setattr(gguf_model, "read_header", lambda _: header)
        return path

    return changed


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7'; Paceline reads dflash, eagle3, gemma3"),
        ({"general.architecture": "clip"}, "is a vision tower, not a model"),
        ({"general.type": "adapter"}, "general.type is 'adapter'"),
        ({"prism.hadamard.version": 1}, "stored rotated"),
        ({"llama.pooling_type": 3}, "is an embedding model"),
        ({"llama.embedding_length": None}, "lacks the key llama.embedding_length"),
        ({"llama.attention.head_count": "many"}, "head_count = 'many'"),
        ({"llama.block_count": 2**30}, "more than 1024"),
        ({"llama.block_count": 9}, "tensors for 4 of its 9 layers"),
        ({"llama.block_count": 3}, "'blk.3.*says that it has 3 layers"),
        ({"llama.rope.scaling.type": "cubic"}, "'cubic', which is not supported"),
        ({"llama.attention.head_count_kv": [2, 2, 1, 2]}, "layers that differ"),
    ],
)
def test_keys_that_cannot_be_honoured_are_refused_by_name(root, change, keys, said):
    with pytest.raises(CheckpointError, match=said):
        read_checkpoint(change(converted(root, "llama"), keys))


def test_tensors_that_cannot_be_used_are_refused_by_name(root, change):
    file = converted(root, "llama")
    one = read_header(file).tensors[name := "blk.1.ffn_up.weight"]
    with pytest.raises(
        CheckpointError, match=r"'blk\.1\.ffn_up\.scale', which the llama architecture has no use"
    ):
        read_checkpoint(change(file, tensors={"blk.1.ffn_up.scale": one}))
    with pytest.raises(CheckpointError, match=f"stores {name} as Q1_0"):
        read_checkpoint(change(file, tensors={name: one._replace(type=BY_NAME["Q1_0"])}))
    with pytest.raises(LoadError, match=r"Missing.*layers\.1\.mlp\.up_proj"):
        load_target(change(file, tensors={name: None}), StockBackend())
    with pytest.raises(LoadError, match=r"Expected shape \(\d+, 1073741824\)"):
        load_target(change(file, {"llama.embedding_length": 2**30}), StockBackend())


def test_a_key_that_is_not_applied_is_a_warning(root, change):
    file, warnings = change(converted(root, "qwen2"), {"qwen2.attention.clamp_kqv": 8.0}), []
    load_target(file, StockBackend(), warn=warnings.append)
    assert len(warnings) == 1 and "qwen2.attention.clamp_kqv = 8.0 is not applied" in warnings[0]


@pytest.mark.parametrize("name", [*CASES, "mtp-head", "dflash2"])
def test_any_lie_gives_a_plan_or_an_error_of_ours(root, change, name):
    file = converted(root, name) if name in CASES else root / f"drafters/{name}.gguf"
    header, rng, refused = read_header(file), random.Random(0), 0
    own = [key for key in header.metadata if key.startswith(header.architecture)]
    values = [None, 0, 1, 7, -1, 2**31 - 1, 2**63, 0.5, float("nan"), "x", True, [], [0, 3], ["x"] * 9]
    for _ in range(30):
        tensor = rng.choice(list(header.tensors.values()))
        shape = rng.choice([(0,), (7,), (3, 5), (2, 3, 32), tensor.shape[::-1]])
        lie = rng.choice(
            [({rng.choice(own): rng.choice(values)}, {})] * 3
            + [({}, {tensor.name: tensor._replace(shape=shape)})]
        )
        try:
            checkpoint = read_checkpoint(change(file, *lie), "none")
        except CheckpointError:
            refused += 1
            continue
        assert footprint(checkpoint, [checkpoint], ModelOptions()).weights > 0
    assert refused


def test_a_folder_stands_for_its_one_model(root, tmp_path):
    folder = shutil.copytree(converted(root, "qwen3_5").parent, tmp_path / "m")
    (folder / "._qwen3_5.gguf").write_bytes(b"\0\5\26\7")
    assert read_checkpoint(folder).path == folder / "qwen3_5.gguf"
    (folder / "b.gguf").write_bytes(b"GGUF")
    with pytest.raises(CheckpointError, match=r"name one of b\.gguf, qwen3_5\.gguf"):
        read_checkpoint(folder)


def test_the_tower_beside_a_model_is_the_one_that_fits_it(root, tmp_path):
    model = shutil.copy(converted(root, DRAFTED), tmp_path / "Tiny3.6-35B-Q4_K_M.gguf")
    tower, gemmas = (read_checkpoint(converted(root, name)).mmproj for name in (DRAFTED, "gemma3"))
    shutil.copy(gemmas, tmp_path / "mmproj-gemma.gguf")
    shutil.copy(tower, tmp_path / "mmproj-Tiny3.6-2B-BF16.gguf")
    (tmp_path / "mmproj-downloading.gguf").write_bytes(b"GGUF")
    (wider := Copy(tower)).tensors["mm.2.weight"] = np.zeros((96, 128))
    wider.write(tmp_path / "mmproj-wider.gguf")
    assert read_checkpoint(model).mmproj is None and "vision_config" not in read_checkpoint(model).config
    why = read_checkpoint(model).gguf.no_images
    assert all(cause in why for cause in ("cut short", "'gemma3'", "width 96", "another size"))
    for name in (
        "mmproj-F32.gguf",
        "mmproj-BF16.gguf",
        "Tiny3.5-35B-mmproj.gguf",
        "Tiny3.6-35B.mmproj-Q8_0.gguf",
    ):
        assert shutil.copy(tower, tmp_path / name) == read_checkpoint(model).mmproj
    assert read_checkpoint(model, "none").mmproj is None
    assert "from GGUF for llama" in read_checkpoint(converted(root, "llama"), tower).gguf.no_images
    plans = [footprint(read_checkpoint(model, one), [], ModelOptions()).fixed for one in (None, "none")]
    assert plans[0] > plans[1]
    for target, named, said in [
        (model, gemmas, "projector of the type 'gemma3'"),
        (model, tmp_path / "mmproj-wider.gguf", "width 96, not 64"),
        (model, tmp_path / "absent.gguf", "absent.gguf: No such file"),
        (root / DRAFTED, tower, "goes with a GGUF model"),
    ]:
        with pytest.raises(CheckpointError, match=said):
            read_checkpoint(target, named)


def test_a_change_to_any_split_is_noticed(root, tmp_path):
    Copy(converted(root, "qwen2")).write(tmp_path / "m.gguf", split_max_tensors=30)
    first, last = sorted(tmp_path.iterdir())
    before = checkpoint_identity(first), stamp(first)
    last.write_bytes(last.read_bytes()[:-4] + b"abcd")
    assert checkpoint_identity(first) != before[0] and stamp(first) != before[1]
