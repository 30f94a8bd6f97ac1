"""The server's edits of paceline.toml, in the forms in which people write it."""

import tomllib

import pytest

from paceline.config.editing import SettingsFile, change
from paceline.config.load import load_settings
from paceline.config.settings import ConfigError
from tests.support.small_gguf import write_gguf

FORMS = [
    "",
    "# only a comment",
    "[models.a]\npath = '.'  # here\n\n[limits]\nn = 2\n\n[models.c]\npath = '.'\n",
    "models = { a = { path = '.', top-k = 3 } }\n",
    "models.a.path = '.'\nmodels.a.top-k = 3\nport = 1\n",
    "[models]\na = { path = '.' }\n",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", FORMS)
def test_only_what_was_asked_for_changes(tmp_path, text, encoding):
    (real := tmp_path / "real.toml").write_text(text, encoding, newline="\r\n")
    real.chmod(0o640)
    (link := tmp_path / "paceline.toml").symlink_to(real)
    file = SettingsFile(load_settings({}, link, {}))
    change(file.section("models", "a"), {"top_k": 9, "stop": ["\n", '"']})
    change(file.section("models", "owner/b.1"), {"chat_template_kwargs": {"x": [1]}})
    change(file.document, {"model": "a"})
    assert file.checked().models["a"].top_k == 9
    file.save()

    expected = tomllib.loads(text) | {"model": "a"}
    own = expected.setdefault("models", {}).setdefault("a", {})
    own |= {"top-k" if "top-k" in own else "top_k": 9, "stop": ["\n", '"']}
    expected["models"]["owner/b.1"] = {"chat_template_kwargs": {"x": [1]}}
    saved = real.read_bytes().decode()
    assert tomllib.loads(saved) == expected and saved.count("#") == text.count("#")
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640 and ("\r\n" in saved) == ("\n" in text)


def test_llama_cpps_preset_is_never_written(tmp_path):
    (preset := tmp_path / "models.ini").write_text(f"[a]\nmodel = {write_gguf(tmp_path / 'a.gguf')}\n")
    with pytest.raises(ConfigError, match="paceline config import"):
        SettingsFile(load_settings({}, preset, {}))


def test_the_last_section_can_be_removed(tmp_path):
    (path := tmp_path / "paceline.toml").write_text("port = 1  # mine\n\n[models.a]\ntop_k = 1\n")
    file = SettingsFile(load_settings({}, path, {}))
    file.remove("models", "a")
    assert file.checked().models == {}
    file.save()
    assert path.read_text().strip() == "port = 1  # mine"
