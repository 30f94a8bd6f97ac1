import json
import shutil

import pytest

from tests.support.server import serve

KEY = "sesame"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="package")
def server(tiny, tmp_path_factory):
    """A thinking model with images and drafts, and one whose name and answers look like markup."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny.scripted(f"{MARKUP} The answer is 2"), folder / "<b>bold")
    flags = ["--model", tiny.hybrid, "--model-dir", folder, "--draft-tokens", 3, "--api-key", KEY]
    with serve(*flags, env={"HF_HUB_OFFLINE": "1"}) as running:
        running.key, running.markup = KEY, MARKUP
        yield running


@pytest.fixture(scope="package")
def sums(server):
    """The name of more questions than a test ever waits for; the answer to each is 2."""
    (folder := server.home / "eval-data").mkdir()
    rows = (json.dumps({"question": f"Sum {n}?", "answer": "#### 2"}) for n in range(5000))
    (folder / "sums.jsonl").write_text("\n".join(rows))
    return "sums.jsonl"
