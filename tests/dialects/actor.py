"""A checkpoint that calls a tool when it has one, and answers in words once the result is in."""

import json

from tests.support.replay import HERMES_TEMPLATE
from tests.support.vocabulary import ID

# A scripted model goes on from the prompt's last token. This one both ends its call and cues its answer.
CUE = "<tool_response>"
_ENDING = "{% if not tools or messages[-1].role == 'tool' %}" + CUE + "{% endif %}"
TEMPLATE = HERMES_TEMPLATE.partition("{% if enable_thinking")[0] + _ENDING


def actor(tiny, name, arguments, answer):
    call = json.dumps({"name": name, "arguments": arguments})
    folder = tiny.scripted(f"<tool_call>\n{call}\n</tool_call>{CUE}{answer}", TEMPLATE, name="actor")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [ID["<|im_end|>"], ID[CUE]]}))
    return folder
