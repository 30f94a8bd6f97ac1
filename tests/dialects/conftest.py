import os

import pytest

from tests.api.conftest import conforms, model_root, qwen, replay  # noqa: F401
from tests.dialects.actor import actor
from tests.dialects.talk import ANSWER
from tests.support.server import serve

# Before the client libraries are imported: nothing may leave this machine.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture(scope="package")
def real(tiny, download):
    """The real program with an API key: a model that acts out a tool call, and a real embedding model."""
    config = f"""
    [models.minilm]
    path = "{download("sentence-transformers/all-MiniLM-L6-v2")}"
    """
    model = actor(tiny, "get_weather", {"city": "Oslo"}, ANSWER)
    with serve("--model", model, "--api-key", "secret", config=config) as server:
        yield server
