"""The Models page, against a hub on loopback."""

import re
import tomllib

import pytest
from playwright.sync_api import expect

from paceline.config.settings import Profile
from paceline.server.admin.dashboard import FOLDER
from tests.support.hub import files_of


@pytest.fixture
def page(shared_page):
    shared_page.goto("/admin#models")
    shared_page.get_by_label("Find a model").fill("")
    yield shared_page
    shared_page.unroute_all(behavior="ignoreErrors")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def saved(server):
    return tomllib.loads((server.home / "paceline.toml").read_text())


def test_a_model_is_checked_downloaded_configured_and_removed(page, server, tiny):
    server.hub.publish(files_of(tiny.qwen3))
    name, dialog = page.get_by_label("on Hugging Face"), page.get_by_role("dialog")
    name.fill("no name")
    name.press("Enter")
    expect(page.locator("#fit .bad")).to_contain_text("OWNER/NAME")
    name.fill("owner/model")
    name.press("Enter")
    expect(page.locator("#fit")).to_contain_text("It fits")
    assert server.http.get("/admin/api/tasks").json() == {"tasks": []}
    press(page, "Download")
    expect(page.locator("#tasks .badge")).to_have_text("done")
    press(page.locator("#tasks"), "Dismiss")

    row = page.locator("#library .row", has_text="owner/model")
    press(row, "Settings")
    expect(dialog.get_by_label("draft_tokens")).to_be_disabled()  # the server has it as a flag
    dialog.get_by_label("Temperature").fill("-1")
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_contain_text("temperature")
    dialog.get_by_label("Temperature").fill("0.25")
    dialog.get_by_label("Other names").fill("<i>short\n 7 ")
    dialog.get_by_label("Drafters").fill(drafter := str(tiny.dflash(tiny.qwen3)))
    dialog.get_by_label("Think before").select_option("no")
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_have_text("Saved.")
    own = {"aliases": ["<i>short", "7"], "draft_model": [drafter], "enable_thinking": False}
    assert saved(server)["models"]["owner/model"] == own | {"temperature": 0.25}
    dialog.get_by_label("Temperature").fill("")
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_have_text("Saved.")
    assert saved(server)["models"]["owner/model"] == own
    expect(row).to_contain_text("also called <i>short")
    press(dialog, "Reset all")
    press(page.get_by_role("dialog", name="Reset all settings"), "Reset")
    expect(dialog).to_have_count(0)
    assert "owner/model" not in saved(server).get("models", {})

    press(row, "Remove")
    expect(dialog).to_contain_text("cannot be undone")
    page.keyboard.press("Enter")  # which must not be the choice that deletes
    expect(dialog).to_have_count(0)
    assert server.status("owner/model")
    press(row, "Remove")
    press(dialog, "Remove")
    expect(page.get_by_role("dialog", name="owner/model was removed")).to_contain_text("That freed")
    expect(row).to_have_count(0)
    press(dialog, "Close")


def test_a_model_that_does_not_fit_and_a_download_that_is_cancelled(page):
    task = {"id": "t", "kind": "pull", "model": "a/b", "state": "running", "completed": 2**30, "total": 2**32}
    page.route("**/api/fit", lambda route: route.fulfill(json={"fits": False, "message": "It does not fit"}))
    page.route("**/api/tasks", lambda route: route.fulfill(json={"tasks": [task]}))
    page.get_by_label("on Hugging Face").fill("a/b")
    press(page, "Check if it fits")
    expect(page.locator("#fit > *")).to_have_text(["It does not fit", "Download anyway"])
    page.get_by_label("on Hugging Face").fill("a/c")
    expect(page.locator("#fit")).to_be_hidden()  # the verdict was another model's

    expect(page.locator("#tasks")).to_contain_text("1.0 GiB of 4.0 GiB")
    with page.expect_request("**/api/tasks/t") as sent:
        press(page.locator("#tasks"), "Cancel")
    assert sent.value.method == "DELETE"


def test_a_users_own_model_is_not_removed_and_quantising_is_started_and_cancelled(page):
    page.get_by_label("Find a model").fill("BOLD")
    expect(page.locator("#library h2")).to_have_text(["<b>bold"])
    dialog = page.get_by_role("dialog")
    press(page.locator("#library"), "Remove")
    expect(dialog).to_contain_text("Paceline did not download")
    expect(dialog.get_by_role("button")).to_have_text(["Close"])
    press(dialog, "Close")

    press(page, "Make smaller")
    dialog.get_by_label("Bits").fill("6")
    press(dialog, "Start")
    task = page.locator("#tasks article", has_text="<b>bold-6bit")
    press(task, "Cancel")
    expect(task.locator(".badge")).to_have_text("cancelled")
    press(task, "Dismiss")
    expect(task).to_have_count(0)


def test_a_profile_is_made_changed_and_removed(page, server):
    dialog, profiles = page.get_by_role("dialog"), page.locator("#profiles")
    press(page, "New profile")
    dialog.get_by_label("Name", exact=True).fill("calm/<i>")
    dialog.get_by_label("Model").first.fill("absent")
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_contain_text("absent")
    dialog.get_by_label("Model").first.fill("<b>bold")
    dialog.get_by_label("System prompt").fill("42")
    press(dialog, "Save")
    press(profiles, "Edit")
    dialog.get_by_text("More, by their names").click()
    dialog.get_by_label("stop", exact=True).fill('["\\n", "END"]')
    press(dialog, "Save")
    expect(profiles).to_contain_text("END")
    assert saved(server)["profiles"] == {
        "calm/<i>": {"model": "<b>bold", "system_prompt": "42", "stop": ["\n", "END"]}
    }
    press(profiles, "Remove")
    press(dialog, "Remove")
    expect(profiles).to_have_text("None yet.")


def test_the_profile_form_has_every_key():
    listed = re.search(r"KEYS = `(.*?)`", (FOLDER / "profiles.js").read_text(), re.DOTALL)[1]
    assert sorted(listed.split()) == sorted(Profile.model_fields)
