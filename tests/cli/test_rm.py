"""What `paceline rm` deletes, and what it leaves."""

import shutil

import pytest

from paceline.server.pool.hub import cached, download
from tests.support.hub import files_of
from tests.support.small_gguf import write_gguf


def gguf(home, name):
    return write_gguf(home / "scratch.gguf", metadata={"general.name": name}).read_bytes()


def test_a_path_that_is_not_one_model_is_kept(paceline, hub, home, tiny):
    data = home / "hub/datasets--owner--data/snapshots" / ("0" * 40)
    data.mkdir(parents=True)
    for name in "ab":
        shutil.copytree(tiny.llama, home / "models/maker" / name)
    for folder in (data, home / "models/maker"):
        assert "There is no model" in paceline("rm", "-y", folder).err and folder.exists()
    assert paceline("rm", "-y", home / "models/maker/a").status == 0


def test_the_users_own_folder_is_kept_wherever_it_is(paceline, hub, home, tiny):
    model = shutil.copytree(tiny.llama, home / "theirs/m")
    (home / "models").symlink_to(home / "theirs")
    assert "did not download" in paceline("rm", "-y", "m").err
    (home / "models").unlink()
    model.parent.rename(home / "models")
    assert "did not download" in paceline("rm", "-y", "m", "--model-dir", "models").err

    hub.publish(files_of(tiny.llama))
    (home / "models/link").symlink_to(download("owner/model"))
    assert "did not download" in paceline("rm", "-y", "link").err and cached("owner/model")


def test_models_in_nested_subfolders_go_one_by_one(paceline, hub, tiny):
    hub.publish(files_of(tiny.llama, "mlx/a/") | files_of(tiny.qwen3, "mlx/b/"))
    for name in "ab":
        download(f"owner/model/mlx/{name}")
    assert paceline("rm", "-y", "owner/model/mlx/a").status == 0
    assert cached("owner/model/mlx/b") and not cached("owner/model/mlx/a")


def test_files_of_one_name_are_told_apart(paceline, hub, home):
    hub.publish({f"{tag}/m.gguf": gguf(home, tag) for tag in ("Q4_0", "Q8_0")})
    first, second = (download(f"owner/model/{tag}/m.gguf") for tag in ("Q4_0", "Q8_0"))
    assert paceline("rm", "-y", "owner/model/Q4_0/m.gguf").status == 0
    assert second.exists() and not first.exists()


def test_older_copies_go_too_unless_the_settings_pin_them(paceline, hub, home):
    commits = []
    for version in "123":
        commits.append(hub.publish({"m-Q8_0.gguf": gguf(home, version)}))
        download("owner/model:Q8_0")
    (home / "paceline.toml").write_text(f'model = "owner/model:Q8_0@{commits[0]}"')
    assert paceline("rm", "-y", "owner/model:Q8_0").status == 0
    assert [file.parent.name for file in home.glob("hub/*/snapshots/*/*.gguf")] == commits[:1]


@pytest.mark.parametrize("config", ['[models.m]\npath = "models/m"', '[profiles.p]\nmodel = "m"'])
def test_a_model_without_which_the_next_start_would_fail_is_kept(paceline, hub, home, tiny, config):
    model = shutil.copytree(tiny.llama, home / "models/m")
    (home / "paceline.toml").write_text(config)
    assert "would not start again" in paceline("rm", "-y", "m").err and model.exists()


def test_a_name_is_suggested_only_if_it_is_near(paceline, hub, tiny):
    hub.publish(files_of(tiny.llama))
    download("owner/model")
    assert "the nearest is owner/model" in paceline("rm", "owner/modle").err
    assert "nearest" not in paceline("rm", "owner/other").err
