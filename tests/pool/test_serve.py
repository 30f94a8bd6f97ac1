"""The `paceline serve` command."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from paceline.config.load import load_settings
from paceline.config.settings import ConfigError
from paceline.server.listener import listen
from paceline.server.pool import Pool
from tests.pool.faults import ask
from tests.support.server import serve


@pytest.fixture(scope="module")
def reported(tiny):
    flags = [
        "--host",
        "127.0.0.1",
        "--model",
        tiny.moe,
        "--draft-model",
        tiny.mtp(tiny.moe),
        "--draft-kind",
        "mtp",
    ]
    with serve(*flags, "--enable-thinking") as server:
        yield server


def test_the_command_line_of_the_bug_report_serves_50_requests(reported, tiny):
    pid = reported.status()["pid"]
    replies = [ask(reported, str(tiny.moe), 12, seed=n, text=f"Question {n}") for n in range(50)]
    assert {(reply["timings"]["engine"], reply["usage"]["completion_tokens"]) for reply in replies} == {
        ("mtp", 12)
    }
    assert sum(reply["timings"]["draft_n"] for reply in replies) > 0
    assert replies[0]["choices"][0]["message"]["reasoning_content"]
    assert (reported.status()["pid"], reported.status()["restarts"]) == (pid, 0)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_printed_curl_line_works(reported):
    line = re.search(r"^curl .*", reported.log(), re.MULTILINE)[0]
    output = subprocess.run(
        [*shlex.split(line), "-sS", "--noproxy", "*"], capture_output=True, check=True
    ).stdout
    assert json.loads(output)["object"] == "chat.completion"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_front_end_never_loads_mlx(reported):
    def has_mlx(pid):
        with open(f"/proc/{pid}/maps") as maps:
            return "libmlx" in maps.read()

    ask(reported, None)
    assert (has_mlx(reported.process.pid), has_mlx(reported.status()["pid"])) == (False, True)


def test_a_model_that_cannot_be_loaded_ends_the_start_with_the_reason(tiny, tmp_path):
    folder = shutil.copytree(tiny.llama, tmp_path / "odd")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 9}))
    with serve("--model", folder, ready=False) as server:
        assert server.process.wait(60) == 1
        assert "Error: odd cannot be loaded" in server.log()


def test_health_is_503_during_a_download_and_a_failed_one_says_why(tmp_path):
    asked, answer = threading.Event(), threading.Event()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.set()
            answer.wait(60)
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path, "HF_HUB_OFFLINE": 0}
        with serve(
            "--model", "owner/absent", env=env | {"NO_PROXY": "*", "no_proxy": "*"}, ready=False
        ) as server:
            assert asked.wait(60)
            assert server.http.get("/health").status_code == 503
            answer.set()
            assert server.process.wait(60) == 2
            assert "Error: Cannot download owner/absent: there is no such folder" in server.log()
        hub.shutdown()


def test_a_bad_flag_gives_one_line_and_status_2(tmp_path):
    command = [sys.executable, "-m", "paceline", "serve", "--disable", "mtp", "--disable", "cache"]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"HOME": "/"}
    )
    assert result.returncode == 2
    assert re.fullmatch(r"Error: --disable: should be .*'dflash'.*\(got 'cache'\)\n", result.stderr)


def test_a_port_in_use_is_named():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ConfigError, match="the port is in use"),
    ):
        listen("127.0.0.1", taken.getsockname()[1])


@pytest.fixture
def pool_of(tiny, tmp_path):
    def make(text, **options):
        names = {"model": tiny.llama, "drafter": tiny.dflash(tiny.llama), "empty": tmp_path}
        (tmp_path / "c.toml").write_text(text.format(**names))
        pool = Pool(load_settings(config=tmp_path / "c.toml", environ={}), **options)
        pool.spare.discard()
        return pool

    return make


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model = "./absent"', "absent is neither a folder that exists nor a Hub id"),
        ('model = "{empty}"', "it has no config.json"),
        ('model = "{drafter}"', "is a DFlash drafter"),
        ('model = "{model}"\ndraft_model = "./absent"', "absent is neither"),
        ('model = "{model}"\ndraft_kind = "mtp"', "no draft_model is named"),
        ('model = "{model}"\nmemory_bytes = "1MiB"', r"it needs .* \(weights .* the budget is 1.0 MiB"),
        ('model_dir = "absent"', r"c.toml: model_dir: .*absent is not a folder"),
        ('model_dir = "{empty}"\ndraft_model = "{drafter}"', "draft_model needs `model`"),
        ("[models.lost]", "c.toml: models.lost: it has no path"),
        (
            '[models.a]\npath = "{model}"\naliases = "a"',
            "c.toml: models.a.aliases: the name a is already taken",
        ),
        (
            '[models.a]\npath = "{model}"\n[profiles.p]\nmodel = "b"',
            "c.toml: profiles.p.model: .*Available: a",
        ),
    ],
)
def test_a_mistake_about_models_stops_the_start(pool_of, text, message):
    with pytest.raises(ConfigError, match=message):
        pool_of(text)


def test_a_setting_that_cannot_apply_is_noted(pool_of):
    text = (
        'model = "{model}"\nmax_context = 99999\ndeterministic = true\nmax_parallel = 2\ndraft_quantize = 4'
    )
    notes = " ".join(pool_of(text).catalog.entries["tiny-llama"].notes)
    assert all(key in notes for key in ("max_context", "max_parallel", "draft_quantize"))


def test_a_hub_id_in_the_cache_needs_no_network(pool_of, smol, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))
    assert pool_of('model = "HuggingFaceTB/SmolLM2-135M-Instruct"').resolve(None).path == smol


def test_a_refusal_to_start_does_not_claim_to_listen(tmp_path):
    command = [sys.executable, "-m", "paceline", "serve", "--port", "0", "--model", tmp_path / "absent"]
    result = subprocess.run(
        command, capture_output=True, text=True, env={"PACELINE_HOME": tmp_path}, cwd=tmp_path
    )
    assert result.returncode == 2 and "absent" in result.stderr and not result.stdout
