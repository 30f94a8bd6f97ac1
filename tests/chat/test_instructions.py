"""Sparse prefill reads the system message and the tools whole, wherever a template puts them."""

import pytest

from paceline.config.settings import Defaults
from paceline.server.chat.plan import make_plan
from paceline.server.chat.request import ChatRequest, Message, Tool
from paceline.server.errors import ApiError
from paceline.server.pool import Served
from tests.support.vocabulary import TEMPLATE

# As Mistral's: both go before the last question.
LATE = """{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}
{% if loop.last %}{{ tools | tojson if tools }}{{ messages[0].content }}{% endif %}
{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant
"""
DOCUMENT = "Turn on the kitchen light. " * 60


def plan(tiny, template, *more, **options):
    folder = tiny.scripted("Yes.", template)
    said = {"system": "Always answer in Dutch.", "user": DOCUMENT, "assistant": "Ja."}
    messages = (*(Message(role, (text,)) for role, text in said.items()), *more, Message("user", (DOCUMENT,)))
    request = ChatRequest(
        messages=messages, tools=(Tool("open_garage", "Opens it."),), options=Defaults(**options)
    )
    return make_plan(Served("m", "m", folder, 0, 9999, Defaults()), request)


def read_whole(made):
    (work,), data = made.work, made.model.vocabulary.data
    marked = {place for start, end in work.sparse.whole for place in range(start, end)}
    return b"".join(data(token) for place, token in enumerate(work.prompt) if place in marked).decode()


@pytest.mark.parametrize("template", [TEMPLATE, LATE], ids=["first", "late"])
def test_they_are_marked_and_the_documents_are_not(tiny, template):
    text = read_whole(plan(tiny, template, sparse_prefill=True))
    assert "Always answer in Dutch." in text and "open_garage" in text and "Opens it." in text
    assert text.count("kitchen light") < 4


@pytest.mark.parametrize("shown", ["m.content | upper", "m.content | tojson", "m.content[:40]"])
def test_so_is_one_that_is_rewritten_or_repeated(tiny, shown):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ SHOWN if m.role == 'system' else m.content }}"
        "<|im_end|>{% endfor %}<|im_start|>assistant\n"
    )
    turn = (
        Message("user", ("Open the blinds. " * 9,)),
        Message("system", ("Mind the zebra.\nIt bites.",)),
        Message("assistant", ("Ja.",)),
    )
    text = read_whole(plan(tiny, template.replace("SHOWN", shown), *turn * 12, sparse_prefill=True)).lower()
    assert text.count("zebra") == 12 and text.count("kitchen light") < 4


def test_it_is_off_unless_asked_for(tiny):
    assert plan(tiny, TEMPLATE).work[0].sparse is None
    with pytest.raises(ApiError, match="need sparse_prefill"):
        plan(tiny, TEMPLATE, sparse_prefill_keep=0.5)
