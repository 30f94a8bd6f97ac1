"""A checkpoint that calls a tool when it has one, and answers in words once the result is in."""

import json

from tests.support.vocabulary import ID

# A scripted model goes on from the prompt's last token. This one both ends its call and cues its answer.
CUE = "<tool_response>"
TEMPLATE = (
    """\
{% if tools %}<|im_start|>system
Call these in <tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
<|im_end|>
{% endfor %}<|im_start|>assistant
{% if not tools or messages[-1].role == 'tool' %}"""
    + CUE
    + "{% endif %}"
)


def actor(tiny, name, arguments, answer):
    call = json.dumps({"name": name, "arguments": arguments})
    folder = tiny.scripted(f"<tool_call>\n{call}\n</tool_call>{CUE}{answer}", TEMPLATE, name="actor")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [ID["<|im_end|>"], ID[CUE]]}))
    return folder
