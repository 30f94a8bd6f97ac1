import io
import logging
import os
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from paceline.cli import main
from tests.support.hub import mock_hub, point_at
from tests.support.server import serve


@pytest.fixture(scope="session")
def polite(tiny):
    """A running server, with the key `secret`."""
    model = tiny.scripted("<think>\nA greeting.\n</think>\n\nGood day!", name="polite")
    with serve("--model", model, "--api-key", "secret") as running:
        yield running


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty working folder and PACELINE_HOME. Port 0 keeps commands away from the user's own server."""
    for name in [name for name in os.environ if name.startswith("PACELINE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path))
    monkeypatch.setenv("PACELINE_PORT", "0")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def hub(home, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "*")
    huggingface_hub.close_session()
    with mock_hub() as running:
        point_at(monkeypatch, running.url)
        yield running
    huggingface_hub.close_session()


@pytest.fixture
def paceline(home, monkeypatch, capsys):
    """Runs the program in this process, which saves a second of imports each time."""

    def run(*words, stdin="", tty=False):
        monkeypatch.setattr(sys, "argv", ["paceline", *map(str, words)])
        monkeypatch.setattr(
            sys, "stdin", SimpleNamespace(buffer=io.BytesIO(stdin.encode()), isatty=lambda: tty)
        )
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err, said=" ".join((out + err).split()))

    yield run
    logging.getLogger("paceline").setLevel(logging.NOTSET)
