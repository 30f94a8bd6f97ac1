"""`paceline chat`, and the image's health check, against real servers."""

import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from paceline.cli.private import private_server
from paceline.client.endpoint import Endpoint
from paceline.server.pool import hub
from tests.support.replay import PLAIN_TEMPLATE, replay_server, served
from tests.support.server import TIMEOUT_S

ANSWER = "<think>\nA greeting.\n</think>\n\nGood day!"


def test_it_finds_the_running_server_and_prints_only_the_answer(paceline, polite, monkeypatch):
    monkeypatch.setenv("PACELINE_PORT", polite.url.rpartition(":")[2])
    result = paceline("chat", "--api-key", "secret", stdin="Hello")
    assert (result.status, result.out) == (0, "Good day!\n")
    assert "A greeting." in result.err and "tokens/s" in result.err and "Starting" not in result.err


def test_mistakes_are_named(paceline, polite):
    assert "API key is missing" in paceline("chat", "--url", polite.url, "Hi").err
    unknown = paceline("chat", "--url", polite.url, "--api-key", "secret", "--model", "rude", "Hi")
    assert unknown.status == 2 and "Available: polite" in unknown.err
    assert "prompt is empty" in paceline("chat", "--url", polite.url).err
    assert "do not apply" in paceline("chat", "--url", polite.url, "--quantize", "4", "Hi").err


def test_turns_are_remembered_until_cleared(paceline, polite, monkeypatch):
    sent, ask = [], Endpoint.ask
    monkeypatch.setattr(
        Endpoint, "ask", lambda self, body, watch: sent.append(body) or ask(self, body, watch)
    )
    typed = iter(["One", "/think on", "/etc/hosts", "/clear", "Three", "/exit"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    result = paceline("chat", "--url", polite.url, "--api-key", "secret", "--system", "Be kind", tty=True)
    assert result.status == 0
    assert [[message["content"] for message in body["messages"]] for body in sent] == [
        ["Be kind", "One"],
        ["Be kind", "One", "Good day!", "/etc/hosts"],
        ["Be kind", "Three"],
    ]
    assert "chat_template_kwargs" not in sent[0] and sent[1]["chat_template_kwargs"]["enable_thinking"]


def test_a_loop_is_ended_and_named_unless_the_guard_is_off(paceline, home):
    loop = "I think that the answer is the same as before. " * 60
    with replay_server() as replay:
        replay.pool.add(served(home, "stuck", PLAIN_TEMPLATE))
        replay.pool.says(loop, width=64)
        guarded = paceline("chat", "--url", replay.url, "Hi")
        free = paceline("chat", "--url", replay.url, "--no-loop-guard", "Hi")
    assert "repeating itself" in guarded.err and len(guarded.out) < len(loop)
    assert "repeating itself" not in free.err and free.out == loop + "\n"


def test_a_conversation_with_its_own_server_survives_ctrl_c(home, tiny):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "paceline", "chat", "--model", tiny.scripted(ANSWER, name="polite")]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    os.close(theirs)

    def until(pattern):
        seen = ""
        while not (found := re.search(pattern + r".*> $", seen, re.DOTALL)):
            assert select.select([ours], [], [], TIMEOUT_S)[0], seen
            seen = re.sub(r"\x1b\[[?\d]*[a-z]", "", seen + os.read(ours, 4096).decode())
        return found

    def send(line, expected):
        os.write(ours, line.encode() + b"\n")
        return until(expected)

    try:
        port = int(until(r"polite at http://127.0.0.1:(\d+)")[1])
        send("Hello\\\nthere", r"A greeting.*Good day!.*tokens")
        os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it
        os.write(ours, b"\n")  # readline sees a signal that came just before its wait only with a key
        until("leaves")
        send("Again", r"Good day!.*tokens")
        send("/clear", "Cleared")
        os.write(ours, b"/exit\n")
        while select.select([ours], [], [], 0.05)[0] and process.poll() is None:
            try:
                os.read(ours, 4096)
            except OSError:  # the terminal has closed
                break
        assert process.wait(TIMEOUT_S) == 0
    finally:
        process.kill()
        os.close(ours)
    socket.create_server(("127.0.0.1", port)).close()  # its server has gone


def test_a_private_server_leaves_out_the_other_models_and_their_profiles(home, tiny):
    (home / "paceline.toml").write_text(
        '[models.big]\npath = "./not-here"\npinned = true\n[profiles.voice]\nmodel = "big"\n'
    )
    with private_server("--model", str(tiny.llama)) as private:
        states = httpx.get(f"{private.url}/health").json()["models"]
    assert states == {tiny.llama.name: "ready"}


@pytest.mark.parametrize("name", ["small", "brief", "briefer", "small:no-think"])
def test_only_the_chats_model_is_downloaded_whatever_name_it_goes_by(paceline, home, monkeypatch, name):
    (home / "paceline.toml").write_text(
        """
        model = "owner/big"
        models.one = {path = "owner/wanted", aliases = ["small"], draft_model = "owner/drafter"}
        models.other = {path = "owner/other", pinned = true}
        profiles.brief.model = "small"
        profiles.briefer.model = "brief:no-think"
        profiles.voice.model = "owner/big"
        """
    )
    fetched = []

    def stop(*_):
        raise hub.ConfigError("stopped")

    monkeypatch.setattr(hub, "fetch", lambda hub_id: fetched.append(hub_id) or home)
    monkeypatch.setattr("paceline.cli.private.private_server", stop)
    assert "stopped" in paceline("chat", "--model", name, "Hi").err
    assert fetched == ["owner/wanted", "owner/drafter"]


def test_a_profile_of_the_default_model_shapes_a_private_chat(paceline, home, tiny):
    model = tiny.scripted(ANSWER, name="polite")
    (home / "paceline.toml").write_text(f'model = "{model}"\n[profiles.brief]\nmax_tokens = 2\n')
    result = paceline("chat", "--model", "brief", "Hi")
    assert result.status == 0 and "[2 tokens" in result.err


def test_the_health_check_needs_no_key_and_fails_without_a_server(polite):
    script = Path(__file__).parents[2] / "docker" / "healthcheck.py"

    def status(port):
        return subprocess.run(
            [sys.executable, script], env=os.environ | {"PACELINE_PORT": str(port)}
        ).returncode

    assert status(polite.url.rpartition(":")[2]) == 0
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert status(silent.getsockname()[1]) == 1
