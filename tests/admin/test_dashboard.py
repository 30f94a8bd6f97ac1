"""The dashboard in headless Chromium, against a server that has an API key."""

import io
import os
import re
import signal

from PIL import Image
from playwright.sync_api import expect

QUEUE = "/admin/api/bench/accuracy/queue"


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    card = page.locator(".assistant").last
    expect(card).to_contain_text("tokens/s")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    return card


def test_a_model_is_pinned_crashes_and_is_unloaded(page, server):
    page.goto("/admin")
    card = page.locator("#model-cards article", has_text="<b>bold")
    card.get_by_role("button", name="Pin", exact=True).click()
    expect(card.locator(".badge")).to_have_text(["ready", "pinned"])
    card.get_by_role("button", name="Unpin").click()
    expect(card.locator(".badge")).to_have_text(["ready"])
    card.get_by_role("button", name="Pin", exact=True).dblclick(delay=50)
    expect(card.locator(".badge")).to_have_text(["ready", "pinned"])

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
    model = page.locator("#model-cards article", has_text="tiny-hybrid")
    expect(model.locator("tbody")).to_contain_text("lookup")
    expect(model.locator(".governor")).to_be_visible()


def test_a_job_is_queued_watched_and_cancelled_on_a_phone(page, server, sums):
    page.set_viewport_size({"width": 320, "height": 740})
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
    before = len(server.http.get(QUEUE).json()["jobs"])
    form.get_by_role("button").dblclick()
    job = page.locator("#jobs article").first
    expect(job).to_contain_text("running")
    form.get_by_label("Questions each").press("Enter")
    expect(page.locator("#problem")).to_contain_text("in the queue already")
    jobs = server.http.get(QUEUE).json()["jobs"]
    assert len(jobs) == before + 1
    assert server.http.post(f"{QUEUE}/{jobs[-1]['id']}/remove").status_code == 409
    expect(job.locator("tbody")).to_contain_text("100.0%")

    for name in ("Overview", "Models", "Chat", "Benchmarks"):
        page.get_by_role("link", name=name).click()
        if name == "Overview":
            expect(page.locator(".chart", has_text="Throughput").locator("b")).to_have_text(
                re.compile("[1-9]")
            )
            expect(page.locator(".chart .area").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 320
    job.get_by_role("button", name="Cancel").click()
    expect(job).to_contain_text("cancelled")
    job.get_by_role("button", name="Remove").click()
    assert os.path.isdir(jobs[-1]["folder"])
    page.get_by_role("dialog").get_by_role("button", name="Remove").click()
    expect(page.locator(f"[data-key='{jobs[-1]['id']}']")).to_have_count(0)
    assert not os.path.exists(jobs[-1]["folder"])


def altered(page, path, alter):
    """The page gets the server's answer, as `alter` leaves it."""

    def answer(route):
        alter(found := route.fetch().json())
        route.fulfill(json=found)

    page.route(f"**{path}", answer)


def test_an_interrupted_job_can_be_cancelled_and_thinking_is_what_the_answers_hold(page):
    counts = dict.fromkeys(("correct", "cut_off", "unparsed", "errors", "output_tokens", "time_s"), 0)
    result = counts | {"benchmark": "gsm8k", "file": "f", "total": 2, "accuracy": 0, "interval": [0, 1]}
    results = [result | {"thinking": True, "thinking_used": used} for used in (False, True)]
    job = {"id": "j", "model_id": "m", "state": "interrupted", "created": "2026-01-01", "benchmarks": []}
    altered(page, QUEUE, lambda queue: queue.update(jobs=[job | {"results": results}]))
    page.goto("/admin#benchmarks")
    expect(page.locator("#jobs a")).to_have_text(["gsm8k, did not think", "gsm8k, thinking"])
    with page.expect_request(f"**{QUEUE}/j/cancel"):
        page.get_by_role("button", name="Cancel").click()


def test_only_models_that_answer_are_offered_and_thinking_only_where_it_works(page, server):
    assert server.status("embedder")["task"] == "embedding"

    def one_thinker(pool):
        for model in pool["models"]:
            model["thinks"] &= model["id"] == "tiny-hybrid"

    altered(page, "/admin/api/models", one_thinker)
    page.goto("/admin")
    for name, form in (("Benchmarks", page.locator("#job-form")), ("Chat", page.locator("#chat-options"))):
        page.get_by_role("link", name=name).click()
        form.get_by_label("Model").select_option("tiny-hybrid")
        expect(form.get_by_label("Model")).not_to_contain_text("embedder")
        form.get_by_label("Thinking").select_option("on")
        form.get_by_label("Model").select_option("<b>bold")
        expect(form.get_by_label("Thinking")).to_be_disabled()
        expect(form.get_by_label("Thinking")).not_to_have_value("on")


def test_the_overview_says_what_waits_and_folds_unloaded_models_away(page):
    def crowd(pool):
        one = pool["models"][0] | {"state": "ready", "pinned": True}
        pool["models"] = [one | {"id": pending, "pending": pending} for pending in ("unload", "reload")]
        pool["models"] += [one | {"id": f"owner/model-{n}", "state": "unloaded"} for n in range(30)]

    altered(page, "/admin/api/models", crowd)
    page.goto("/admin")
    shown = page.locator("#model-cards .badge:visible")
    expect(shown).to_have_text(["waiting to unload", "waiting to reload", "pinned"])
    expect(page.locator("[data-key=unload]")).to_contain_text("It unloads once its running requests")
    page.get_by_text("30 models are not loaded").click()
    expect(page.locator(".row .badge:visible")).to_have_text(["unloaded"] * 30)


def test_a_changed_key_is_named_and_asked_for_once(page):
    page.clock.install()
    page.goto("/admin")
    expect(page.locator("#link")).to_have_text("live")
    refused = []
    page.route("**/admin/api/**", lambda route: (refused.append(route), route.fulfill(status=401)))
    page.clock.fast_forward(1000)
    expect(page.locator("#offline")).to_contain_text("API key has changed")
    page.clock.fast_forward(20_000)
    page.get_by_role("link", name="Models").click()
    expect(page.locator("#models-page")).to_be_visible()
    assert len(refused) == 1
    page.unroute_all()
    page.get_by_role("button", name="Enter the key").click()
    expect(page.locator("#link")).to_have_text("live")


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
