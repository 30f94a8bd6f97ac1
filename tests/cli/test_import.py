"""`paceline config import`."""

import json
import tomllib
from pathlib import Path

import pytest

from paceline.config.load import read_config
from paceline.server.pool.survey import Survey

SAMPLES = Path(__file__).with_name("samples")
INI, OMLX = SAMPLES / "models.ini", SAMPLES / "model_settings.json"


def test_omlx_settings_are_carried_over_or_listed(paceline):
    result = paceline("config", "import", OMLX)
    assert tomllib.loads(result.out) == {
        "version": 1,
        "model": "Qwen3.6-35B-A3B-4bit",
        "models": {
            "Qwen3.6-35B-A3B-4bit": {
                "max_context": 65536,
                "temperature": 0.6,
                "top_k": 20,
                "idle_unload_s": 600,
                "aliases": ["agent"],
                "thinking_budget": 2048,
                "preserve_thinking": True,
                "pinned": True,
                "draft_model": ["mlx-community/Qwen3.5-0.8B-4bit", "z-lab/Qwen3.6-35B-A3B-DFlash"],
                "sparse_prefill": True,
                "sparse_prefill_keep": 0.3,
                "sparse_prefill_threshold": 8192,
                "draft_quantize": 8,
                "draft_max_tokens": 7,
            },
            "mlx-community--Qwen3.5-4B-4bit": {
                "path": "mlx-community/Qwen3.5-4B-4bit",
                "enable_thinking": False,
                "draft_tokens": 2,
                "pinned": False,
            },
        },
    }
    assert "(Paceline drafts at any length): dflash_max_ctx" in result.said
    assert "(off in oMLX): dflash_enabled, dflash_draft_model" in result.said
    assert "(kv_bits should be 4 or 8 (got 3.5)): turboquant_kv_bits" in result.said


def test_an_omlx_home_becomes_a_config_that_starts(paceline, home, tiny):
    """oMLX keeps settings for deleted models and for drafters, and either would stop the server."""
    drafter = tiny.dflash(tiny.qwen3)
    (home / "disk" / "publisher").mkdir(parents=True)
    for folder in (tiny.qwen3, drafter):
        (home / "disk" / "publisher" / folder.name).symlink_to(folder)
    models = {
        "tiny-qwen3": {"dflash_enabled": True, "dflash_draft_model": drafter.name, "model_alias": "q"},
        drafter.name: {"is_pinned": False},
        "deleted": {"is_default": True, "top_p": 0.5},
    }
    (home / "model_settings.json").write_text(json.dumps({"version": 1, "models": models}))
    (home / "settings.json").write_text(json.dumps({"model": {"model_dirs": [str(home / "disk")]}}))

    result = paceline("config", "import", "model_settings.json", "-o", "new.toml")
    assert "Imported 1 of 3 models" in result.said
    assert "# top_p = 0.5" in (home / "new.toml").read_text()
    survey = Survey(read_config(home / "new.toml"))
    assert not survey.mistakes
    assert survey.entries[survey.resolve("q").model_id].drafter_kinds == {"dflash"}

    again = paceline("config", "import", OMLX, "-o", "new.toml")
    assert again.status == 2 and "never overwritten" in again.said
    assert "tiny-qwen3" in (home / "new.toml").read_text()


def test_a_preset_is_carried_over_and_a_model_can_be_replaced(paceline):
    result = paceline("config", "import", INI, "--use", "agent=mlx-community/Qwen3.6-35B-A3B-4bit")
    assert tomllib.loads(result.out) == {
        "version": 1,
        "max_context": 8192,
        "temperature": 0.7,
        "models": {
            "agent": {
                "path": "mlx-community/Qwen3.6-35B-A3B-4bit",
                "aliases": ["coder", "default-model"],
                "max_context": 65536,
                "max_parallel": 2,
                "kv_bits": 8,
                "prefix_cache_bytes": 2**32,
                "draft_model": ["/models/drafter-q8_0.gguf"],
                "draft_max_tokens": 7,
                "draft_min_probability": 0.4,
                "preload": True,
            },
            "unsloth/Qwen3.5-4B-GGUF:Q8_0": {
                "temperature": 0.3,
                "top_k": 20,
                "disable": ["prefix-cache"],
                "path": "unsloth/Qwen3.5-4B-GGUF:Q8_0",
                "enable_thinking": False,
                "chat_template_kwargs": {"tone": "dry"},
            },
        },
    }
    assert "Imported 2 of 2 models" in result.said
    assert "the drafter /models/drafter-q8_0.gguf is not here" in result.said
    for key in ("n-gpu-layers (line 6)", "mirostat (line 22)", "api-key"):
        assert result.said.count(key) == 1
    assert "do-not-print-this" not in result.said


@pytest.mark.parametrize("sample", [INI, OMLX])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(paceline, home, sample, encoding):
    (home / "copy.txt").write_text(sample.read_text(), encoding=encoding, newline="\r\n")
    assert paceline("config", "import", "copy.txt") == paceline("config", "import", sample)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no settings"),
        (
            "[a]\n--ctx-size 4096",
            "line 2 is neither `[model]` nor `key = value`; keys have no leading dashes",
        ),
        ('{"models": {"a": {},}}', "not valid JSON"),
        ('{"version": "1.0", "server": {}}', "oMLX keeps that in model_settings.json"),
        ('{"version": 2, "models": {}}', "its version is 2"),
        ('{"models": {"a": 1}}', "the model 'a' needs"),
        ('{"models": {"a": {}, "a": {}}}', "'a' stands twice"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(paceline, home, text, cause):
    (home / "theirs").write_text(text)
    result = paceline("config", "import", "theirs")
    assert (result.status, result.out) == (2, "")
    assert "theirs: " in result.err and cause in result.err


def test_our_own_settings_are_not_read_as_ini(paceline, home):
    (home / "paceline.toml").write_text('[models.small]\npath = "owner/model"\n')
    result = paceline("config", "import", "paceline.toml")
    assert (result.status, result.out) == (2, "") and "models.ini" in result.err
