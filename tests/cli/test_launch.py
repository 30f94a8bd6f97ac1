"""`paceline launch`, with stand-ins for the clients that really call the server."""

import json
import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from paceline.cli.agents import AGENTS


@pytest.fixture
def launch(paceline, home, monkeypatch):
    (programs := home / "bin").mkdir()
    for name in AGENTS:
        (programs / name).write_text(
            f"#!{sys.executable} -IS\n{Path(__file__).with_name('stand_in.py').read_text()}"
        )
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")

    def run(*words):
        result = paceline("launch", *words)
        seen = home / "seen.json"
        return SimpleNamespace(**vars(result), **(json.loads(seen.read_text()) if seen.exists() else {}))

    return run


@pytest.fixture
def running(home, polite, monkeypatch):
    monkeypatch.setenv("PACELINE_PORT", polite.url.rpartition(":")[2])
    monkeypatch.setenv("PACELINE_API_KEY", "secret")
    return polite


@pytest.mark.parametrize("client", AGENTS)
def test_the_client_reaches_the_running_server_despite_the_users_variables(
    launch, running, home, monkeypatch, client
):
    (user := home / "user").mkdir()
    monkeypatch.setenv("HOME", str(user))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for name in ("ANTHROPIC_BASE_URL", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "intranet")
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"model": "other/model"}')
        result = launch(client, "-phello", "--model", "polite", "two words", "--", "--model", "-h")
    assert result.status == 7 and "Good day!" in result.reply
    assert result.arguments[-4:] == ["-phello", "two words", "--model", "-h"]
    assert result.context == running.status()["max_context"]
    assert "Warning" not in result.err and result.out == ""
    assert result.env["no_proxy"] == "intranet,127.0.0.1"
    assert "secret" not in " ".join(result.arguments) + result.err
    assert not any(user.iterdir())


def test_claude_loses_other_accounts_and_keeps_preferences(launch, running, monkeypatch):
    gone = ("ANTHROPIC_API_KEY", "CLAUDE_CODE_USE_BEDROCK", "ANTHROPIC_SMALL_FAST_MODEL")
    kept = ("CLAUDE_CODE_USE_POWERSHELL_TOOL", "CLAUDE_CODE_MAX_OUTPUT_TOKENS")
    for name in (*gone, *kept, "ANTHROPIC_DEFAULT_HAIKU_MODEL"):
        monkeypatch.setenv(name, "1")
    env = launch("claude").env
    assert [env.get(name) for name in (*gone, *kept)] == [None, None, None, "1", "1"]
    assert env["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "polite"
    assert env["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] == env["CLAUDE_CODE_DISABLE_1M_CONTEXT"] == "1"


def test_codexs_overrides_all_go_before_its_subcommand(launch, running):
    result = launch("codex", "--", "exec", "-c", "a=1", "--config=b=2", "--json", "--", "-cat")
    assert result.arguments[-8:] == ["-c", "a=1", "-c", "b=2", "exec", "--json", "--", "-cat"]


def test_an_interrupt_is_left_to_the_client_and_a_termination_is_passed_on(launch, running):
    assert launch("claude", "--interrupt").status == 128 + 15


def test_without_a_server_it_starts_one_that_ends_with_the_client(launch, tiny, home):
    (home / "paceline.toml").write_text("max_context = 4096")
    result = launch("claude", "--model", tiny.scripted("Ready.", name="ready"))
    assert result.status == 7 and "Ready." in result.reply
    assert "context of 4,096 tokens, and Claude Code needs about 64,000" in result.err
    assert result.env["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == "1024"
    socket.create_server(("127.0.0.1", int(result.env["ANTHROPIC_BASE_URL"].rpartition(":")[2]))).close()


def test_mistakes_are_named_before_the_client_starts(launch, polite, home, monkeypatch):
    there = ("--url", polite.url, "--api-key", "secret")
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", "[]")
    for words, said in (
        (("cursor",), "Choose from claude, codex, opencode"),
        (("codex", "--model"), "requires an argument"),
        (("codex", *there[:2]), "API key is missing"),
        (("codex", *there, "--model", "rude"), "Available: polite"),
        (("codex", *there, "--config", "a=1"), "Leave out --config"),
        (("opencode", *there), "must be a plain JSON object"),
    ):
        result = launch(*words)
        assert result.status == 2 and said in result.said
    monkeypatch.setenv("PATH", str(home))
    assert "npm install -g @openai/codex" in launch("codex").err
    assert not (home / "seen.json").exists()
