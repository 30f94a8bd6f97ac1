"""Markdown's tree, and the route that serves it."""

import json

import psutil
import pytest

from paceline.server.admin import markdown_tree
from paceline.server.admin.markdown import MOST_CHARS
from paceline.server.admin.markdown_tree import tree

ANSWER = """Title
=====

Some *text* 🙂\r
on two lines.

1. one

2. two
   - inner

```python
def f():

    return "x"  # why
```
| a | b |
|---|--:|
| 1 | 2 |

> quoted
#hash

    indented

---
"""


def blocks(text):
    found = tree(text)
    return found["settled"] + found["open"]


def elements(nodes):
    for node in nodes:
        if isinstance(node, list):
            yield node
            yield from elements(node[2])


def text_of(nodes):
    return "".join(node if isinstance(node, str) else text_of(node[2]) for node in nodes)


@pytest.mark.parametrize("step", [1, 7])
def test_a_text_parsed_as_it_grows_gives_the_same_blocks(step):
    settled, rest, longest = [], "", 0
    for start in range(0, len(ANSWER), step):
        found = tree(rest + ANSWER[start : start + step])
        settled, rest = settled + found["settled"], found["rest"]
        longest = max(longest, len(rest))
    assert settled + found["open"] == blocks(ANSWER)
    assert " ".join(block[0] for block in blocks(ANSWER)) == "h1 p ol pre table blockquote pre hr"
    assert longest < len(ANSWER) / 2


def test_markup_stays_text_and_only_web_and_mail_links_are_made():
    markup = "<script>alert(1)</script> <img src=x>"
    assert blocks(markup) == [["p", {}, [markup]]]
    bad = [
        "javascript:alert(1)",
        "JaVa&#115;cript:x",
        "data:image/png;base64,AA",
        "/admin",
        "//a.test",
        "ftp://a",
    ]
    good = ["https://a.test/x", "HTTP://a.test", "mailto:a@a.test"]
    found = blocks(" ".join(f"[x]({address}) ![x]({address})" for address in bad + good))
    assert [node[:2] for node in elements(found[0][2])] == [
        ["a", {"href": one}] for one in good for _ in "12"
    ]


@pytest.mark.parametrize("language", ["python", "console", "make", "raw", "no-such-language", ""])
def test_colouring_leaves_code_as_it_is(language):
    code = "\n\tif x:  # <b>\n$ ls\n"
    (block,) = blocks(f"```{language}\n{code}\n```")
    assert text_of([block]) == code and block[1] == {"language": language}
    assert language != "python" or ["span", {"colour": "keyword"}, ["if"]] in block[2]


@pytest.mark.parametrize(
    "text",
    [
        "*" * 2000 + "x" + "*" * 2000,
        "> " * 500 + "x",
        "- " * 500 + "x",
        f"[x]: http://a.test/{'a' * 5000}\n\n" + "[x] " * 1000,
        "|x" * 100 + "\n" + "|-" * 100 + "\n" + "|\n" * 100,
    ],
    ids=["emphasis", "quotes", "lists", "references", "table"],
)
def test_hostile_text_gives_a_small_and_shallow_tree_that_still_holds_it(text):
    def depth(nodes):
        return max((1 + depth(node[2]) for node in nodes if isinstance(node, list)), default=0)

    found = blocks(text)
    assert depth(found) < 40 and len(json.dumps(found)) < 100 * len(text) and "x" in text_of(found)


def test_work_beyond_the_budget_is_given_up(monkeypatch):
    def endless(*_):
        while True:
            pass

    monkeypatch.setattr(markdown_tree, "BUDGET_S", 0.05)
    monkeypatch.setattr(markdown_tree, "_coloured", endless)
    assert blocks("```py\nif\n```") == [["pre", {"language": "py"}, ["if"]]]
    monkeypatch.setattr(markdown_tree._PARSER, "parse", endless)
    assert blocks("*x*") == [["plain", {}, ["*x*"]]]


def test_the_route_takes_a_long_answer_and_outlives_its_process(server):
    def post(text):
        return server.http.post("/admin/api/markdown", json={"text": text})

    assert text_of(post("word " * 20_000).json()["open"]) == ("word " * 20_000).strip()
    assert post("x" * (MOST_CHARS + 1)).status_code == 400
    children = psutil.Process(server.process.pid).children()
    (parser,) = [child for child in children if markdown_tree.__name__ in child.cmdline()]
    parser.kill()
    assert [post("*x*").status_code for _ in range(2)] in ([200, 200], [503, 200])


def test_only_conversations_may_be_large_among_admin_bodies(server):
    body = {"model": "absent", "messages": [{"role": "user", "content": "x" * 2**17}]}
    assert server.http.post("/admin/api/chat", json=body).status_code == 404
    assert server.http.post("/admin/api/pull", json=body).status_code == 413
