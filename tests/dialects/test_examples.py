"""The example config files, with tiny checkpoints in place of the Hub's."""

from pathlib import Path

from paceline.config.load import read_config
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


def test_the_agents_model_has_both_drafters_and_its_profiles(tiny):
    found = catalog("qwen3.6-35b-a3b.toml", tiny)
    assert found.entries["agent"].drafter_kinds == {"dflash", "mtp"}
    assert [found.resolve(name).model_id for name in (None, "quick", "voice")] == ["agent"] * 3
