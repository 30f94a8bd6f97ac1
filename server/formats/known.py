"""The formats that probing cannot find, because no template writes them as the model does."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import product

from paceline.server.formats.description import NAME, CallFormat, Expression, Format, Tagged

Mentions = Callable[[str], bool]

_OBJECT = f'{{"name": "{NAME}", "arguments": '
KINDS = ("string", "integer", "number", "boolean", "null", "array", "object")

# One list, not a block for each call: small models close a list, but repeat blocks until the token limit.
GENERIC = CallFormat(start="<tool_call>[", heads=(_OBJECT,), tail="}", separator=", ", end="]</tool_call>")
HERMES = CallFormat(heads=(f"<tool_call>\n{_OBJECT}",), tail="}\n</tool_call>", separator="\n")
QWEN_XML = CallFormat(
    heads=(f"<tool_call>\n<function={NAME}>",),
    arguments=Tagged("\n<parameter=", dict.fromkeys(KINDS, ">\n"), "\n</parameter>"),
    tail="\n</function>\n</tool_call>",
    separator="\n",
)
MISTRAL = CallFormat(heads=(f"[TOOL_CALLS]{NAME}[ARGS]",))
_PYTHONIC = CallFormat(
    start="<|tool_call_start|>[",
    heads=(NAME,),
    arguments=Expression("()", "="),
    separator=", ",
    end="]<|tool_call_end|>",
)
_EXAMPLE = re.compile(
    r'<([^<>\s]+)>(\s*)(\[?)\{"name":.{1,80}?"(arguments|parameters)":.{1,200}?(\s*)</\1>', re.S
)

# A thought's start and end, and an answer's, for a template that never writes a past thought.
_THOUGHTS = (
    ("<think>\n", "\n</think>", "<response>", "</response>"),
    ("<think>\n", "\n</think>", "<answer>\n", "\n</answer>"),
    ("<think>\n", "\n</think>", "", ""),
    ("<longcat_think>\n", "\n</longcat_think>", "", ""),
    ("<|think:start|>\n", "\n<|think:end|>", "", ""),
    ("[THINK]", "[/THINK]", "", ""),
    ("<|channel>thought\n", "\n<channel|>", "", ""),
    ("<|inner_prefix|>", "<|inner_suffix|>", "", ""),
    ("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n", "", "\n[END FINAL RESPONSE]"),
)


def described_calls(prompt: str, mentions: Mentions) -> CallFormat | None:
    """For a template that presents tools, as in `prompt`, and ignores past calls."""
    if "<tool_call>" in prompt and "<function=" in prompt:
        return QWEN_XML
    if found := _EXAMPLE.search(prompt):
        tag, before, listed, key, after = found.groups()
        head = _OBJECT.replace("arguments", key)
        if listed:
            return replace(GENERIC, start=f"<{tag}>{before}[", heads=(head,), end=f"]{after}</{tag}>")
        return replace(HERMES, heads=(f"<{tag}>{before}{head}",), tail=f"}}{after}</{tag}>")
    if "<tool_call>" in prompt:
        return HERMES
    if "<|tool_call|>" in prompt:
        return replace(GENERIC, start="<|tool_call|>[", end="]")
    return _PYTHONIC if mentions("<|tool_call_start|>") else None


def described_thought(turn: Format, told: str, mentions: Mentions) -> Format:
    """An answer's markers count only where `told`, the template and its prompt, has them."""
    for start, end, answer_start, answer_end in _THOUGHTS:
        if mentions(end.strip()) and answer_start.strip() in told and answer_end.strip() in told:
            turn = replace(turn, thought_start=start, thought_end=end)
            starts = (answer_start,) if answer_start else ()
            return replace(turn, other_answer_starts=starts, answer_end=answer_end) if answer_end else turn
    return turn


def with_channels(turn: Format) -> Format:
    """gpt-oss names a call's recipient after its channel, where its template names it before."""
    if turn.answer_start != "<|channel|>final<|message|>":
        return turn
    to, channels = f" to=functions.{NAME}", ("<|channel|>commentary", "<|channel|>analysis")
    heads = [
        f"{first}{second}{kind}<|message|>"
        for channel, kind in product(channels, (" <|constrain|>json", " json", " code", ""))
        for first, second in ((channel, to), (to, channel))
    ]
    written = turn.calls.heads if turn.calls else ()
    return replace(
        turn,
        thought_start=f"{channels[1]}<|message|>",
        thought_end="<|end|><|start|>assistant",
        answer_end="",
        other_answer_starts=(f"{channels[0]}<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        turn_ends=("<|return|>", "<|call|>"),
        efforts=("low", "medium", "high"),
        calls=CallFormat(
            heads=(heads[0], *written),
            slips=tuple(heads[1:]),
            separator=turn.calls.separator if turn.calls else None,
        ),
    )
