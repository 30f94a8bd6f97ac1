import json

import pytest

from tests.support.replay import HERMES_TEMPLATE, PLAIN_TEMPLATE, replay_server, served

QWEN_TEMPLATES = ("qwen3_6", "qwen3_5_think", "qwen3_5_nothink")


@pytest.fixture(scope="session")
def model_root(tmp_path_factory):
    return tmp_path_factory.mktemp("replayed")


@pytest.fixture(scope="session")
def replay(model_root):
    limits = {"messages": 50, "tools": 40, "n": 4, "images": 2, "image_bytes": 5000, "image_pixels": 10_000}
    with replay_server(limits=limits) as server:
        for model in (
            served(model_root, "qwen", images=True, enable_thinking=False),
            served(model_root, "hermes", HERMES_TEMPLATE),
            served(model_root, "plain", PLAIN_TEMPLATE, max_context=1000),
        ):
            server.pool.add(model)
        yield server


@pytest.fixture(params=["qwen", *QWEN_TEMPLATES])
def qwen(request, replay, model_root):
    """The name of a model with our Qwen-like template, then with each of Qwen's own. Thinking is off."""
    name = request.param
    if name not in replay.pool.models:
        template = (request.getfixturevalue("shared") / f"checkpoints/{name}.jinja").read_text()
        replay.pool.add(served(model_root, name, template, images=True, enable_thinking=False))
    return name


@pytest.fixture(scope="session")
def conforms(shared):
    """Checks a body against one of OpenAI's published schemas."""
    import jsonschema

    spec = json.loads((shared / "openai-spec/replies.json").read_text())
    return lambda body, name: jsonschema.Draft202012Validator(
        {"$ref": f"#/components/schemas/{name}", **spec}
    ).validate(body)
