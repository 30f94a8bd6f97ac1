"""The example config files, with tiny checkpoints in place of the Hub's."""

from pathlib import Path

from paceline.config.load import read_config
from paceline.config.settings import Settings
from paceline.server.pool.catalog import Catalog

EXAMPLES = Path(__file__).resolve().parents[2] / "config/examples"


def catalog(name, tiny):
    def fetch(location):
        drafter = tiny.dflash if "DFlash" in location else tiny.mtp if "MTP" in location else None
        return drafter(tiny.moe) if drafter else tiny.moe

    return Catalog(read_config(EXAMPLES / name), 2**33, fetch)


def test_home_assistant_preselects_a_model_that_does_not_think(tiny):
    first = catalog("voice-assistant.toml", tiny).listing()[0]
    assert (first.name, first.defaults.enable_thinking) == ("voice", False)


def test_an_embedding_model_is_never_the_one_preselected(tiny, download):
    models = {"embed": download("sentence-transformers/all-MiniLM-L6-v2"), "chat": tiny.llama}
    settings = Settings(models={name: {"path": str(path)} for name, path in models.items()})
    names = [served.name for served in Catalog(settings, 2**33).listing()]
    assert names == ["chat", "chat:no-think", "embed"]


def test_the_agents_model_has_both_drafters_and_its_profiles(tiny):
    found = catalog("qwen3.6-35b-a3b.toml", tiny)
    assert found.entries["agent"].drafter_kinds == {"dflash", "mtp"}
    assert [found.resolve(name).model_id for name in (None, "quick", "voice")] == ["agent"] * 3
