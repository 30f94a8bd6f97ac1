"""The dashboard in headless Chromium, against a server that has an API key."""

import io
import os
import re
import shutil
import signal

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, server):
    """Fails the test if a script throws, breaks the content policy, or loads anything from elsewhere."""
    faults = []
    with browser.new_context(
        base_url=server.url, http_credentials={"username": "", "password": server.key}
    ) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith((server.url, "data:")) or faults.append(sent.url))
        yield page
    assert not faults


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    card = page.locator(".assistant").last
    expect(card).to_contain_text("tokens/s")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return card


def test_a_model_is_pinned_crashes_and_is_unloaded(page, server):
    page.goto("/admin")
    card = page.locator("#models article", has_text="<b>bold")
    card.get_by_role("button", name="Pin", exact=True).click()
    expect(card.locator(".badge")).to_have_text(["ready", "pinned"])
    card.get_by_role("button", name="Unpin").click()
    expect(card.locator(".badge")).to_have_text(["ready"])

    os.kill(server.status("<b>bold")["pid"], signal.SIGABRT)
    expect(card).to_contain_text("Restarts1")
    page.locator("#crashes summary", has_text="<b>bold: The worker was ended by SIGABRT").click()
    expect(page.locator("#crashes pre")).to_contain_text("Fatal Python error")

    card.get_by_role("button", name="Unload").click()
    expect(card.locator(".badge")).to_have_text(["unloaded"])
    expect(page.locator("#crashes pre")).to_be_visible()  # updates leave an opened report open
    card.get_by_role("button", name="Load", exact=True).click()
    expect(card.locator(".badge")).to_have_text(["ready"])


def test_learning_is_shown(page, server):
    def with_lessons(route):
        found = route.fetch().json()
        lesson = {
            "time": "2026-01-01T00:00:00+00:00",
            "adopted": True,
            "candidate": 5.5,
            "before": 1,
            "lookup": 4.25,
        }
        found["models"][0]["learning"] = {
            "activity": "training",
            "stage": "40% of the lesson",
            "answers": 600,
            "tokens": 27_000,
            "bytes": 2**28,
            "most_bytes": 2**31,
            "drafter": "<i>folder",
            "lesson_count": 2,
            "lessons": [lesson, lesson | {"adopted": False, "candidate": 5.4, "before": 5.6}],
        }
        route.fulfill(json=found)

    page.route("**/admin/api/models", with_lessons)
    page.goto("/admin")
    for text in ("Training: 40% of the lesson", "Answers kept600", "5.60drafter, 4.25 lookup", "<i>folder"):
        expect(page.locator(".learning")).to_contain_text(text)
    page.unroute_all(behavior="ignoreErrors")


def test_output_and_names_stay_text(page, server):
    page.goto("/admin#chat")
    page.locator("#chat-options").get_by_label("Model").select_option("<b>bold")
    expect(say(page, "<i>Hello</i>")).to_contain_text(server.markup)
    expect(page.locator(".user")).to_have_text("<i>Hello</i>")
    expect(page.locator("#messages img, #messages i, select b")).to_have_count(0)


def test_chat_shows_thinking_images_and_drafts(page):
    page.goto("/admin#chat")
    options = page.locator("#chat-options")
    options.get_by_label("Model").select_option("tiny-hybrid")
    options.get_by_label("Thinking").select_option("on")
    options.get_by_label("Temperature").fill("0")
    options.get_by_label("Most tokens").fill("40")
    Image.new("RGB", (64, 64), "red").save(picture := io.BytesIO(), "png")
    page.locator("[name=files]").set_input_files(
        {"name": "red.png", "mimeType": "image/png", "buffer": picture.getvalue()}
    )
    expect(page.locator("#attachments img")).to_have_count(1)
    with page.expect_request("**/admin/api/chat") as sent:
        card = say(page, "What is this?")
    assert sent.value.post_data_json["messages"][0]["content"][0]["image_url"]["url"].startswith(
        "data:image/png"
    )
    expect(page.locator(".user img")).to_be_visible()
    expect(card.locator(".thinking .text")).to_be_visible()

    for _ in range(2):  # lookup then has the first answer to draft the second from
        page.get_by_role("button", name="New chat").click()
        drafted = say(page, "Again.").locator(".drafted").first
    expect(drafted).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    options.get_by_label("Colour drafts").check()
    expect(drafted).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")

    page.get_by_role("link", name="Overview").click()
    model = page.locator("#models article", has_text="tiny-hybrid")
    expect(model.locator("tbody")).to_contain_text("lookup")
    expect(model.locator(".governor")).to_be_visible()


def test_a_job_is_queued_watched_and_cancelled_on_a_phone(page, server, sums):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/admin#benchmarks")
    form = page.locator("#job-form")
    expect(form.get_by_label("humaneval")).to_be_disabled()
    form.get_by_label("gsm8k").check()
    form.get_by_label("Model").select_option("<b>bold")
    form.get_by_label("Questions each").fill("")
    (gone := server.home / "eval-data" / "gone.json").touch()
    form.locator("[name=data]").select_option(gone.name)
    page.route("**/queue/add", lambda route: (gone.unlink(), route.continue_()), times=1)
    form.get_by_role("button").click()
    expect(page.locator("#problem")).to_contain_text("There is no 'gone.json'")
    form.locator("[name=data]").select_option(sums)
    form.get_by_role("button").click()
    job = page.locator("#jobs article").first
    expect(job).to_contain_text("running")
    expect(job.locator("tbody")).to_contain_text("100.0%")

    for name in ("Overview", "Chat", "Benchmarks"):
        page.get_by_role("link", name=name).click()
        if name == "Overview":
            expect(page.locator(".chart", has_text="Throughput").locator("b")).to_have_text(
                re.compile("[1-9]")
            )
            expect(page.locator(".chart .area").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    job.get_by_role("button", name="Cancel").click()
    expect(job).to_contain_text("cancelled")


def test_the_theme_follows_the_system_until_it_is_switched_and_an_outage_shows(page):
    dark, light = "rgb(16, 20, 22)", "rgb(244, 246, 247)"
    page.emulate_media(color_scheme="dark")
    page.goto("/admin/")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)

    page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()
    page.context.set_offline(False)
    expect(page.locator("#link")).to_have_text("live")
