"""The chat page, with answers that the test writes piece by piece."""

import pytest
from playwright.sync_api import expect

SCRIPTED = """
const real = fetch;
window.asked = [];
window.parsed = 0;
window.fetch = async (url, options) => {
  if (url.endsWith("/markdown")) parsed += JSON.parse(options.body).text.length;
  if (!url.endsWith("/chat")) return real(url, options);
  asked.push(JSON.parse(options.body));
  return new Response(new ReadableStream({start(stream) {
    options.signal.onabort = () => stream.error(options.signal.reason);
    const line = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
    window.write = (content) => line(JSON.stringify({choices: [{delta: {content}}]}));
    window.finish = (more) => {
      const timings = {predicted_n: 9, predicted_per_second: 1, prompt_ms: 1, ...more};
      line(JSON.stringify({choices: [{delta: {}, finish_reason: "stop"}], timings}));
      line("[DONE]");
    };
  }}));
};
"""
ANSWER = """## Plan
1. **Bold** and `code`, [a link][far] and [none](javascript:alert(1))
2. ![picture](http://127.0.0.1:9/x.png) <img src=x onerror=alert(1)>

```python
def f(): return "<b>"
```

| a | b |
|---|--:|
| 1 | 2 |

[far]: https://example.test/
"""


@pytest.fixture(scope="module")
def scripted(shared_page):
    shared_page.add_init_script(SCRIPTED)
    shared_page.goto("/admin#chat")
    shared_page.locator("#chat-options").get_by_label("Model").select_option("<b>bold")
    return shared_page


@pytest.fixture
def chat(scripted):
    scripted.set_viewport_size({"width": 1280, "height": 720})
    scripted.get_by_role("button", name="New chat").click()
    scripted.evaluate("asked = []; parsed = 0")
    return scripted


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").dblclick()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()


def test_markdown_is_shown_as_it_comes_and_the_chat_survives_a_reload(chat):
    ask(chat, "**Mine** stays")
    answer = chat.locator(".markdown").first
    chat.evaluate("text => write(text)", ANSWER[:20])
    expect(answer.locator("h2")).to_have_text("Plan")
    chat.evaluate("text => write(text)", ANSWER[20:])
    chat.evaluate("finish({looped: true})")
    expect(chat.get_by_role("button", name="Send")).to_be_enabled()
    assert [body["loop_guard"] for body in chat.evaluate("asked")] == [True]
    ask(chat, "More")
    chat.evaluate("write('Half')")
    expect(chat.locator(".markdown").last).to_have_text("Half")
    chat.get_by_label("Message").fill("Unsent")
    chat.get_by_label("Temperature").fill("0.5")

    chat.reload()
    expect(chat.locator(".user")).to_have_text(["**Mine** stays", "More"])
    expect(answer.locator("li strong")).to_have_text("Bold")
    expect(answer.locator("a")).to_have_text(["a link", "[image: picture]"])
    expect(answer.locator("pre")).to_have_text('def f(): return "<b>"')
    expect(answer.locator("[data-colour=keyword]")).to_have_text(["def", "return"])
    expect(answer.locator("td").last).to_have_css("text-align", "right")
    expect(answer).to_contain_text("<img src=x onerror=alert(1)>")
    expect(chat.locator("#messages img, #messages b")).to_have_count(0)
    expect(chat.locator(".assistant")).to_contain_text(["kept repeating itself", "Stopped by a reload"])
    expect(chat.locator("#chat-options").get_by_label("Model")).to_have_value("<b>bold")
    chat.get_by_role("button", name="Send").click()
    (body,) = chat.evaluate("asked")
    assert [one["content"] for one in body["messages"]] == [
        "**Mine** stays",
        ANSWER,
        "More",
        "Half",
        "Unsent",
    ]
    assert body["temperature"] == 0.5

    chat.get_by_role("button", name="New chat").click()
    assert chat.evaluate("JSON.parse(sessionStorage.chat).turns") == []


def test_a_message_that_gets_no_answer_leaves_no_turn(chat):
    ask(chat, "Hello")
    for interrupt in (chat.get_by_role("button", name="Stop").click, chat.reload):
        expect(chat.locator(".user")).to_have_count(1)
        interrupt()
        expect(chat.get_by_label("Message")).to_have_value("Hello")
        expect(chat.locator("#messages article")).to_have_count(0)
        chat.get_by_label("Message").press("Enter")
    assert chat.evaluate("asked[0].messages") == [{"role": "user", "content": "Hello"}]


def test_an_image_too_large_to_keep_does_not_lose_the_text(chat):
    chat.evaluate(
        """() => {
          const files = new DataTransfer(), input = document.querySelector("[name=files]");
          files.items.add(new File([new Uint8Array(5e6)], "large.png", {type: "image/png"}));
          input.files = files.files;
          input.onchange();
        }"""
    )
    expect(chat.locator("#attachments img")).to_have_count(1)
    ask(chat, "Look")
    chat.evaluate("write('Seen'); finish()")
    expect(chat.get_by_role("button", name="Send")).to_be_enabled()
    chat.reload()
    expect(chat.locator("#messages article")).to_contain_text(["LookIts image was too large", "Seen"])


def test_a_long_block_is_not_parsed_again_for_each_piece(chat):
    ask(chat, "Code")
    chat.evaluate("text => write(text)", "```\n" + "line\n" * 2000)
    expect(chat.locator(".markdown pre")).to_be_visible()
    for count in range(1, 6):
        chat.evaluate("write('more ')")
        expect(chat.locator(".markdown pre")).to_contain_text("more " * count)
    chat.evaluate("text => write(text)", "line\n" * 200 + "```\n# End")
    expect(chat.locator(".markdown h1")).to_be_visible()
    assert chat.evaluate("parsed") == 10_004 + 11_038


def test_at_320_pixels_the_conversation_has_most_of_the_screen(chat):
    chat.set_viewport_size({"width": 320, "height": 568})
    ask(chat, "Wide")
    chat.evaluate("text => write(text)", f"```\n{'wide ' * 50}\n```\n{'x' * 200}")
    expect(chat.locator(".markdown pre")).to_be_visible()
    assert chat.locator("#messages").bounding_box()["height"] > 568 / 2
    for selector in ("html", "nav", "#messages"):
        assert chat.locator(selector).evaluate("node => node.scrollWidth <= node.clientWidth")
    expect(chat.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=1)
    chat.get_by_role("button", name="Options").click()
    expect(chat.get_by_label("Temperature")).to_be_visible()
