"""Models whose files come, go and change under a running server."""

import asyncio
import json
import os
import shutil
import signal
import threading

import pytest

from paceline.config.checkpoint import read_checkpoint
from paceline.config.settings import Settings
from paceline.engines.models.identity import checkpoint_identity
from paceline.server.errors import ApiError
from paceline.server.pool import Pool, catalog, rescan, templates
from paceline.server.pool.catalog import Catalog
from paceline.server.pool.status import health
from tests.pool.faults import FOREVER, ask, faulty, post, streaming, text_of
from tests.support.checkpoints import write_dflash
from tests.support.server import serve, until

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        \xff".ljust(4096, b"\0")


def litter(folder):
    for file in list(folder.iterdir()):
        (folder / f"._{file.name}").write_bytes(APPLE_DOUBLE)
        (folder / f".partial.{file.name}").write_bytes(b"")
    (folder / ".DS_Store").write_bytes(APPLE_DOUBLE)
    return folder


def set_context(folder, tokens):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": tokens}))


def names(found):
    return [served.name for served in found.listing() if ":" not in served.name]


def test_replaced_files_are_served_together_and_litter_changes_nothing(tiny, tmp_path):
    model = litter(shutil.copytree(tiny.scripted("The first answer"), tmp_path / "model"))
    taps = {"block_size": 8, "mask_token_id": 1, "target_layer_ids": [0]}
    drafter = litter(write_dflash(tmp_path / "drafter", model, dflash_config=taps))
    with serve("--model", model, "--draft-model", drafter, "--no-enable-thinking") as server:

        def answer():
            return text_of(ask(server, "model", 40, ignore_eos=False))

        assert answer() == "The first answer"
        assert "dflash" in server.status()["drafters"], server.log()
        (model / "notes.txt").write_text("Not one of its files")
        assert answer() == "The first answer" and server.status()["loads"] == 1

        shutil.copytree(tiny.scripted("Quite another reply, now"), model, dirs_exist_ok=True)
        set_context(model, 512)
        assert answer() == "Quite another reply, now"
        assert (server.status()["loads"], server.status()["max_context"]) == (2, 512)


def test_hidden_files_are_no_part_of_a_checkpoint(tiny, tmp_path):
    model = shutil.copytree(tiny.llama, tmp_path / "model")
    before = checkpoint_identity(model), read_checkpoint(model)
    assert (checkpoint_identity(litter(model)), read_checkpoint(model)) == before


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("changing")
    for name in ("running", "crashing", "pinned", "deleted"):
        shutil.copytree(tiny.llama, folder / name)
    with faulty("--model-dir", folder, stand_in=True) as running:
        running.folder = folder
        yield running


def test_a_running_answer_keeps_its_worker_while_the_files_change(server):
    with streaming(server, "running", FOREVER) as chunks:
        next(chunks)
        old = server.status("running")
        set_context(server.folder / "running", 512)
        assert server.status("running")["pid"] == old["pid"]
        assert all("error" not in next(chunks) for _ in range(20))
    ask(server, "running")
    first, second = (load["spec"] for load in server.faults.trace("load")[-2:])
    assert second["max_context"] == 512 and second["request_bytes"] <= first["request_bytes"]
    assert server.status("running")["pid"] != old["pid"]


def test_an_answer_is_never_resumed_on_other_weights(server):
    with streaming(server, "crashing", FOREVER) as chunks:
        next(chunks)
        pid = server.status("crashing")["pid"]
        set_context(server.folder / "crashing", 70_000)
        os.kill(pid, signal.SIGKILL)
        assert list(chunks)[-1]["error"]["code"] == "model_changed"
    ask(server, "crashing")


def test_a_pinned_model_is_loaded_again_by_itself(server):
    server.http.post("/admin/api/models/pinned/pin").raise_for_status()
    set_context(server.folder / "pinned", 512)
    until(lambda: [server.status("pinned")[key] for key in ("state", "max_context")] == ["ready", 512])


def test_a_deleted_model_leaves_the_list_and_frees_its_memory(server):
    ask(server, "deleted")
    before = server.http.get("/admin/api/models").json()["memory_reserved"]
    shutil.rmtree(server.folder / "deleted")
    assert "deleted" not in server.http.get("/v1/models").text
    assert post(server, "deleted").status_code == 404
    until(lambda: server.http.get("/admin/api/models").json()["memory_reserved"] < before)


def test_a_name_that_is_not_utf8_breaks_no_route(server, tiny):
    odd = os.fsdecode(b"caf\xe9")
    try:
        shutil.copytree(tiny.llama, server.folder / odd)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    shutil.copytree(tiny.llama, server.folder / f"{odd}s" / "inner")
    (server.home / "eval-data" / odd).mkdir(parents=True)
    until(lambda: post(server, "caf\\xe9").status_code == 400)
    assert "is not UTF-8: rename it" in post(server, "inner").text
    assert post(server, "absent").status_code == 404
    admin = (f"/admin/api/{route}" for route in ("models", "stats", "bench/accuracy/queue"))
    for route in ("/v1/models", "/api/tags", "/api/ps", "/health", "/metrics", *admin):
        assert server.http.get(route).status_code == 200, route


def test_a_model_is_read_again_at_each_stage_of_its_copy(tiny, tmp_path):
    found, folder = Catalog(Settings(model_dir=[tmp_path]), 2**33), tmp_path / "new"
    shutil.copytree(tiny.llama, folder, ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    weights = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(weights[:-1])
    with pytest.raises(ApiError, match="cut short"):
        (found := found.rescanned()).resolve("new")
    (folder / "model.safetensors").write_bytes(weights)
    found = found.rescanned()
    assert not found.resolve("new").thinks
    shutil.copytree(tiny.llama, folder, dirs_exist_ok=True)
    found = found.rescanned()
    assert found.resolve("new:no-think")
    assert found.rescanned().entries["new"] is found.entries["new"]


def test_a_folder_keeps_its_name_when_a_namesake_comes_or_goes(tiny, tmp_path):
    shutil.copytree(tiny.llama, tmp_path / "b" / "same")
    found = Catalog(Settings(model_dir=[tmp_path]), 2**33)
    shutil.copytree(tiny.llama, tmp_path / "a" / "same")
    found = found.rescanned()
    assert [found.resolve(name).path.parent.name for name in ("same", "a/same")] == ["b", "a"]
    shutil.rmtree(tmp_path / "b")
    assert names(found.rescanned()) == ["a/same"]


def test_a_named_model_goes_and_returns_with_its_aliases_and_profiles(tiny, tmp_path):
    folder = shutil.copytree(tiny.llama, tmp_path / "files")
    models = {"m": {"path": str(folder), "aliases": ["alias"]}}
    pool = Pool(
        Settings(serve_downloaded=False, home=tmp_path, models=models, profiles={"voice": {"model": "alias"}})
    )
    entry, pool.started = pool.catalog.entries["m"], True
    folder.rename(tmp_path / "away")
    asyncio.run(pool.refresh(entry))
    assert names(pool) == [] and health(pool).status == "unavailable"
    for name in ("m", "alias", "voice"):
        with pytest.raises(ApiError, match=r"no config\.json"):
            pool.resolve(name)
    (tmp_path / "away").rename(folder)
    assert names(pool.catalog.rescanned()) == ["m", "alias", "voice"]


def test_a_request_that_read_other_files_gets_no_worker(tiny, tmp_path):
    folder = shutil.copytree(tiny.llama, tmp_path / "files")
    pool = Pool(Settings(home=tmp_path, models={"m": {"path": str(folder)}}))
    served, file = pool.resolve("m"), folder / "tokenizer.json"
    times = file.stat()
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` may leave it

    async def lease():
        async with pool.lease(served):
            pass

    with pytest.raises(ApiError, match="changed on disk"):
        asyncio.run(lease())
    assert pool.resolve("m").stamp != served.stamp and not pool.reserved


def test_a_scan_runs_beside_the_event_loop_which_outwaits_no_stalled_disk(tiny, tmp_path, monkeypatch):
    pool = Pool(Settings(home=tmp_path, model_dir=[tmp_path]))
    folder = shutil.copytree(tiny.llama, tmp_path / "new")
    (folder / "chat_template.jinja").write_text("{# a thought #}{{ messages[0].content }}")
    (folder / "tokenizer_config.json").write_text("{}")
    release, seen = threading.Event(), {}

    def watch(module, name):
        original = getattr(module, name)

        def watched(*arguments):
            seen[name] = threading.current_thread()
            assert release.wait(60)
            return original(*arguments)

        monkeypatch.setattr(module, name, watched)

    watch(catalog, "discover_all")
    watch(templates, "_format")
    monkeypatch.setattr(rescan, "_PATIENCE_S", 0.01)

    async def scan():
        await pool.refresh()
        assert names(pool) == []
        release.set()
        while not names(pool):
            await pool.refresh()
            await asyncio.sleep(0.01)

    asyncio.run(scan())
    assert len(seen) == 2 and threading.current_thread() not in seen.values()
