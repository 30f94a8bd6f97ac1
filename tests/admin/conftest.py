import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.hub import mock_hub
from tests.support.server import serve

KEY = "sesame"
MARKUP = "<img src=x onerror=alert(1)>"
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="package")
def server(tiny, tmp_path_factory):
    """A thinking model with images and drafts, one whose name and answers are markup, and an embedder."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny.scripted(f"{MARKUP} The answer is 2"), folder / "<b>bold")
    embedder = shutil.copytree(tiny.qwen3, folder / "embedder")
    stages = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "pooling"}]
    (embedder / "modules.json").write_text(json.dumps(stages))
    (embedder / "pooling").mkdir()
    (embedder / "pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    flags = ["--model", tiny.hybrid, "--model-dir", folder, "--draft-tokens", 3, "--api-key", KEY]
    with mock_hub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path_factory.mktemp("hub"), "HF_HUB_OFFLINE": 0}
        env |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "no_proxy": "*"}
        with serve(*flags, env=env | {"PACELINE_SERVE_DOWNLOADED": 1}) as running:
            running.key, running.markup, running.hub = KEY, MARKUP, hub
            yield running


@pytest.fixture(scope="module")
def browser():
    """No longer than that: while it is open, Playwright's event loop keeps others from running."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def watched_page(browser, server):
    """Fails if a script throws, breaks the content policy, or loads anything from elsewhere."""

    @contextmanager
    def opened():
        faults, own = [], (server.url, "data:")
        with browser.new_context(
            base_url=server.url, http_credentials={"username": "", "password": server.key}
        ) as context:
            page = context.new_page()
            page.set_default_timeout(PATIENCE_MS)
            page.on("pageerror", faults.append)
            page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
            page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
            yield page
            page.unroute_all(behavior="ignoreErrors")
        assert not faults

    return opened


@pytest.fixture
def page(watched_page):
    with watched_page() as page:
        yield page


@pytest.fixture(scope="module")
def shared_page(watched_page):
    """For tests that need no fresh tab, which takes a second to open."""
    with watched_page() as page:
        yield page


@pytest.fixture
def run_async():
    """In a thread, since Playwright keeps an event loop running in this one."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda work: thread.submit(asyncio.run, work).result()


@pytest.fixture(scope="package")
def sums(server):
    """The name of more questions than a test ever waits for; the answer to each is 2."""
    (folder := server.home / "eval-data").mkdir()
    rows = (json.dumps({"question": f"Sum {n}?", "answer": "#### 2"}) for n in range(5000))
    (folder / "sums.jsonl").write_text("\n".join(rows))
    return "sums.jsonl"
