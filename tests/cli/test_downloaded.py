"""Downloaded models beside named ones, as the settings change and at the next start."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient

from paceline.config.learning import learnt_folder
from paceline.config.load import load_settings
from paceline.server.app import create_app
from paceline.server.pool.catalog import Catalog
from paceline.server.pool.hub import cache_folder, download
from paceline.server.pool.sections import only_default
from tests.support.encoders import write_encoder
from tests.support.hub import files_of

MODEL = "/admin/api/models/{}/settings"


@pytest.fixture
def start(hub, home, tiny):
    """With owner/model downloaded, and a model `own` in the folder `mine`. No worker is started."""
    hub.publish(files_of(tiny.llama))
    download("owner/model")
    shutil.copytree(tiny.llama, home / "mine/own")

    def start(config):
        (home / "paceline.toml").write_text(config)
        return restarted()

    return start


def restarted():
    return Catalog(load_settings(), 2**33, downloaded=True).rescanned()


@pytest.fixture
def admin(start, monkeypatch):
    """The routes alone: without its lifespan, the application loads no model."""
    monkeypatch.setattr("paceline.server.pool.process.Spare.fill", lambda _: None)

    def admin(config):
        start(config)
        app = create_app(load_settings())
        return app.state.pool, TestClient(app, "http://127.0.0.1", client=("127.0.0.1", 1))

    return admin


def test_configuring_a_downloaded_model_leaves_the_only_named_one_the_default(admin):
    pool, http = admin('[models.a]\npath = "mine/own"\n[profiles.voice]\ntop_k = 1\n')
    assert http.patch(MODEL.format("owner/model"), json={"top_k": 2}).status_code == 200
    for catalog in (pool.catalog, restarted()):
        assert catalog.resolve(None).model_id == catalog.resolve("voice").model_id == "a"


def test_a_new_section_does_not_pin_a_downloaded_model(admin):
    _, http = admin('model = "mine/own"\n[models."*"]\npreload = true\npinned = true\n')
    assert not http.patch(MODEL.format("owner/model"), json={"top_k": 2}).json()["status"]["pinned"]
    assert not restarted().entries["owner/model"].options.preload


def test_the_default_models_drafters_leave_auto_to_the_others(admin):
    pool, http = admin('model = "mine/own"\ndraft_model = "auto"\n')
    changed = http.patch(MODEL.format("own"), json={"draft_model": ["owner/model"]}).json()
    assert changed["settings"]["draft_model"] == ["owner/model"]
    for catalog in (pool.catalog, restarted()):
        assert catalog.settings.draft_model == ("auto",)
        assert catalog.entries["own"].options.draft_model == ("owner/model",)
        assert catalog.rescanned().resolve("owner/model")  # a model that drafts still answers


def test_a_hand_edit_of_the_section_for_all_is_taken_in(start, home):
    catalog = start('model_dir = "mine"\n[models."*"]\ntop_k = 1\n')
    (home / "paceline.toml").write_text('model_dir = "mine"\n[models."*"]\ntop_k = 2\n')
    catalog = catalog.reconfigured(load_settings())
    assert [catalog.resolve(name).defaults.top_k for name in ("own", "owner/model")] == [2, 2]


def test_a_named_model_follows_its_update(start, hub, tiny):
    catalog = start('[models."owner/model"]\ntop_k = 1\n')
    hub.publish(files_of(tiny.qwen3))
    updated = download("owner/model")
    assert catalog.rescanned().resolve("owner/model").path == updated


def test_an_embedding_server_still_lists_its_own_model_first(start, home):
    (home / "encoder").mkdir()
    write_encoder(home / "encoder", "MPNetModel")
    catalog = start('model = "encoder"')
    assert [one.task for one in catalog.listing()[:2]] == ["embedding", "chat"]


def test_a_private_server_starts_with_a_profile_of_a_downloaded_model(start):
    settings = start('model_dir = "mine"\n[profiles.p]\nmodel = "owner/model"\n').settings
    assert Catalog(only_default(settings), 2**33, downloaded=True).resolve("p")


def test_forget_follows_a_profile(paceline, home):
    (home / "paceline.toml").write_text('[profiles.p]\nmodel = "owner/model"\n')
    (folder := learnt_folder(home, "owner/model") / ("0" * 16)).mkdir(parents=True)
    assert paceline("forget", "--model", "p").status == 0 and not folder.exists()


@pytest.mark.parametrize("taken", ["owner/model", "own"])
def test_an_alias_or_a_profile_cannot_take_a_models_name(admin, home, taken):
    config = 'model = "mine/own"\n[models.b]\npath = "mine/other"\n'
    shutil.copytree(home / "mine/own", home / "mine/other")
    _, http = admin(config)
    assert "already taken" in http.patch(MODEL.format("b"), json={"aliases": [taken]}).text
    assert "already taken" in http.put(f"/admin/api/profiles/{taken}", json={"model": "b"}).text
    assert (home / "paceline.toml").read_text() == config


@pytest.mark.parametrize("default", ["mine/own", "owner/absent"])
def test_a_downloaded_model_is_listed_as_served(paceline, start, home, default):
    (home / "paceline.toml").write_text(f'model = "{default}"')
    states = {row["name"]: row["state"] for row in json.loads(paceline("models", "--json").out)}
    assert states["owner/model"] == "loads on demand"


def test_a_removed_model_says_how_to_get_it_back(paceline, start):
    catalog = start('[models."owner/model"]\ntop_k = 1\n')
    assert paceline("rm", "owner/model", "--yes").status == 0
    assert "paceline pull owner/model" in catalog.rescanned().names.unservable["owner/model"]


def test_chat_does_not_take_a_models_name_for_a_prompt(paceline, start):
    assert "--model owner/model" in paceline("chat", "owner/model", "Hello").err


def test_an_abandoned_download_deletes_only_its_own_unfinished_file(hub):
    (blobs := cache_folder() / "models--owner--model/blobs").mkdir(parents=True)
    (others := blobs / "a.1.incomplete").touch()
    code = (
        "import sys, huggingface_hub.file_download; from paceline.server.pool.hub import abandon;"
        "own = open(sys.argv[1], 'wb'); abandon(2, None)"
    )
    env = os.environ | {"HF_HUB_CACHE": str(cache_folder())}
    ended = subprocess.run([sys.executable, "-c", code, blobs / "b.2.incomplete"], env=env)
    assert ended.returncode == 128 + signal.SIGINT and list(blobs.iterdir()) == [others]
