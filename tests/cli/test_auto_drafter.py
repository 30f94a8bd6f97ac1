"""`--draft-model auto`, against a hub on loopback and folders of tiny models."""

import json
import shutil

import mlx.core as mx
import pytest

from paceline.config import pairs
from paceline.config.load import load_settings
from paceline.server.pool.catalog import Catalog
from paceline.server.pool.survey import Survey
from tests.support import checkpoints as made
from tests.support.hub import files_of
from tests.support.server import serve, until
from tests.support.small_gguf import write_gguf
from tests.support.vocabulary import write_tokenizer

BUDGET = 2**32


def place(source, folder):
    return shutil.copytree(source, folder)


def small(folder, layers=1, **more):
    config = made.DENSE | {"model_type": "llama", "num_hidden_layers": layers, "intermediate_size": 32} | more
    write_tokenizer(made.save(folder, config, made.dense_weights(config, mx.bfloat16)))
    return folder


def entry(model, budget=BUDGET, **flags):
    settings = load_settings({"model": str(model), "draft_model": ["auto"], "max_context": 512} | flags)
    return next(iter(Catalog(settings, budget, companions=True).entries.values()))


def chosen(model, **flags):
    return [drafter.name.rpartition("/")[2] for drafter in entry(model, **flags).drafters]


def test_it_prefers_a_drafter_made_for_the_model_to_a_relative(hub, home, tiny):
    model = place(tiny.llama, home / "models/Tiny-2-7B-4bit")
    assert "auto found no drafter" in entry(model).notes[-1]

    foreign = small(home / "models/another-tokenizer", hidden_size=32)
    text = (foreign / "tokenizer.json").read_text()
    (foreign / "tokenizer.json").write_text(text.replace('"Q"', '"QQ"'))
    made.write_dflash(home / "models/Tiny-2-7B-DFlash-old", model, num_target_layers=9)
    small(home / "models/too-large", layers=4)
    assert chosen(model) == []
    small(home / "elsewhere/relative")
    assert chosen(model, model_dir=[str(home / "elsewhere")]) == ["relative"]
    write_gguf(home / "models/smaller.gguf")
    assert chosen(model, model_dir=[str(home / "elsewhere")]) == ["smaller.gguf"]

    for name in ("Tiny-3-7B-DFlash", "Tiny-2-7B-DFlash"):
        place(tiny.dflash(tiny.llama), home / "models" / name)
    assert chosen(model) == ["Tiny-2-7B-DFlash"]
    assert "Tiny-2-7B-DFlash, which lies beside it" in entry(model).pairing
    assert chosen(model, disable=["dflash"]) == ["smaller.gguf"]
    assert hub.sent == []


def test_a_head_inside_the_model_comes_first(hub, home, tiny):
    model = place(tiny.hybrid, home / "model")
    head = mx.load(str(tiny.mtp(tiny.hybrid) / "model.safetensors"))
    mx.save_safetensors(str(model / "head.safetensors"), {f"mtp.{k}": v for k, v in head.items()})
    place(tiny.dflash(tiny.hybrid), model / "dflash")
    assert chosen(model) == [] and entry(model).pairing.endswith("its own MTP head")
    assert chosen(model, disable=["mtp"]) == ["dflash"]


def test_sparse_prefill_gets_a_smaller_model_beside_the_best_drafter(hub, home, tiny):
    model = place(tiny.llama, home / "models/large")
    place(tiny.dflash(tiny.llama), model / "dflash")
    assert "no smaller model for sparse_prefill" in entry(model, sparse_prefill=True).notes[-1]
    small(home / "models/little")
    assert chosen(model) == chosen(model, sparse_prefill=True, disable=["sparse-prefill"]) == ["dflash"]
    assert chosen(model, sparse_prefill=True) == ["dflash", "little"]
    alone = entry(model, sparse_prefill=True, draft_tokens=0)
    assert (alone.drafter_kinds, alone.notes) == ({"draft-model"}, ()) and "to score" in alone.pairing


def test_one_in_its_repository_is_downloaded(hub, tiny):
    hub.publish(files_of(tiny.llama) | files_of(tiny.dflash(tiny.llama), "dflash/"))
    assert "which is in its repository" in entry("owner/model").pairing
    assert "dflash/model.safetensors" in hub.sent


def test_a_published_one_is_downloaded_only_if_it_fits(hub, home, tiny, monkeypatch, paceline):
    (home / "pairs.toml").write_text('"Tiny-7B" = "owner/other"\n"Tiny-7B-Chat" = "owner/model"')
    monkeypatch.setattr(pairs, "TABLE", home / "pairs.toml")
    hub.publish(files_of(tiny.dflash(tiny.llama)))
    model = place(tiny.llama, home / "models/tiny-7b-chat-MLX")
    plain = entry(model, draft_tokens=0)
    assert "auto has no effect" in plain.notes[-1]

    tight = entry(model, plain.plan.footprint.fixed + plain.plan.footprint.state.request(512) + 9999)
    assert "passed over owner/model: its 0.2 MiB do not fit" in tight.notes[-2]
    (surveyed,) = Survey(load_settings({"model": str(model), "draft_model": ["auto"]})).entries.values()
    assert "paceline pull owner/model" in surveyed.notes[-2]
    assert (
        "would download owner/model, which was published for it" in paceline("doctor", "--model", model).said
    )
    hub.down = True
    assert "the Hub does not give it" in entry(model).notes[-2]
    assert hub.sent == []
    hub.down = False
    assert chosen(model) == ["model"] and "model.safetensors" in hub.sent


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        ("mlx-community/Qwen3.6-35B-A3B-4bit", "Qwen3.6-35B"),
        ("Qwen3.5-4B-UD-Q4_K_M.gguf", "Qwen3.5-4B"),
        ("Qwen3.5-14B", ""),
    ],
)
def test_the_table_goes_by_whole_words(name, drafter):
    found = pairs.published([name]) or ""
    assert drafter in found and bool(found) == bool(drafter)


def test_a_server_drafts_with_what_it_found_for_each_model_and_mentions_it_otherwise(
    home, tiny, paceline, hub
):
    model = place(tiny.llama, home / "models/large")
    small(home / "models/little")
    config = 'draft_model = "auto"\nmodel_dir = "models"'
    (home / "paceline.toml").write_text(config)
    rows = {row["name"]: row["drafters"] for row in json.loads(paceline("models", "--json").out)}
    assert rows == {"large": [str(home / "models/little")], "little": []}

    other = place(tiny.qwen3, home / "models/other")
    config = f'draft_tokens = 2\n[models.paired]\npath = "{other}"\ndraft_model = "auto"'
    with serve("--model", model, env={"HF_HUB_CACHE": home / "hub"}, config=config, ready=False) as server:
        until(lambda: "large has no drafter; `--draft-model auto` would take" in server.log())
        body = {"model": "paired", "prompt": "Turn on the light", "max_tokens": 9, "ignore_eos": True}
        timings = server.http.post("/v1/completions", json=body).json()["timings"]
        assert "for paired, draft_model=auto chose" in server.log()
    assert timings["engine"] == "draft-model" and timings["draft_n"]
