import pytest

from tests.support.replay import HERMES_TEMPLATE, PLAIN_TEMPLATE, served


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("text-models")
    return {
        "xml": served(root, "xml", images=True),
        "hermes": served(root, "hermes", HERMES_TEMPLATE),
        "generic": served(root, "generic", PLAIN_TEMPLATE),
    }
