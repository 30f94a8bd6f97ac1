"""A request's prompt: rendered once, tokenised once, with the places worth a cache snapshot."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

from paceline.config.settings import Defaults
from paceline.config.values import RESERVED_ARGUMENTS
from paceline.engines.messages import Spans
from paceline.server.chat import conversation
from paceline.server.chat.instructions import in_tokens, instruction_spans
from paceline.server.chat.model import TextModel
from paceline.server.chat.request import ChatRequest, Message, Tool
from paceline.server.chat.vocabulary import Encoded, Vocabulary, as_text
from paceline.server.errors import ApiError
from paceline.server.formats.description import Format, trigger
from paceline.server.formats.learning import EFFORTS
from paceline.server.formats.template import Template, TemplateRefused

ThinkState = Literal["open", "possible", "closed"]  # of the thinking, where the answer begins

_SLICE_CHARS = 2**18


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    marks: tuple[int, ...] = ()
    think: ThinkState = "closed"
    needs_space: bool = False  # it ends like "Assistant:", so the answer's first space is no part of it
    answer_begun: bool = False  # it ends with the marker that an answer starts with
    instructions: Spans = ()  # its system messages and tools; looked for only under sparse prefill


def raw_prompt(model: TextModel, prompt: str | list[int], context: int) -> Prompt:
    vocabulary = model.vocabulary
    if isinstance(prompt, str):
        refuse_huge(vocabulary, prompt, context, "prompt")
        prompt = vocabulary.encode_raw(prompt)
    elif unknown := [token for token in prompt if not 0 <= token < vocabulary.size]:
        raise ApiError(400, f"Token {unknown[0]} is outside 0 to {vocabulary.size - 1}.", param="prompt")
    if not prompt:
        raise ApiError(400, "The prompt is empty.", param="prompt")
    return Prompt(prompt)


def chat_prompt(
    model: TextModel,
    request: ChatRequest,
    options: Defaults,
    *,
    context: int,
    constrained: bool,
) -> Prompt:
    template = model.template
    if template is None:
        message = "This model has no chat template. Use /v1/completions, or serve it with --chat-template."
        raise ApiError(400, message, param="model")
    messages = [_disarm(message, model) for message in conversation.order_results(request.messages)]
    tools = [_disarm_tool(tool, model) for tool in request.tools]
    begun = messages.pop().text if request.continue_last else None
    thinks = False if begun is not None else options.enable_thinking

    turn = model.format
    variables = _variables(request, options, thinks, turn)
    given, may_call = messages, request.tool_choice != "none"
    messages, text = render_chat(model, given, tools, variables, may_call=may_call)

    def render(others: list[Message], with_tools: bool) -> str:
        return render_chat(model, others, tools if with_tools else [], variables, may_call=may_call)[1]

    positions, spans = _mark_positions(model, template, messages, text), []
    if options.sparse_prefill:
        spans = [(0, max(positions[0], 0))] if len(positions) > 1 else []  # all before the first question
        spans += instruction_spans(text, given, render, has_tools=bool(tools))
    ending, think = _settle_thinking(model, template, text, thinks, constrained)
    text += ending
    answer_begun = bool(turn.answer_start) and text.rstrip().endswith(turn.answer_start.strip())
    if begun is not None:
        text, answer_begun = text + ("" if answer_begun else turn.answer_start) + begun, True
    refuse_huge(model.vocabulary, text, context, "messages")
    encoded = model.vocabulary.encode_chat(text)
    if not encoded.tokens:
        raise ApiError(400, "The model's chat template made an empty prompt.", param="messages")
    whole = in_tokens(spans, text, encoded, model.vocabulary)
    needs_space = not (begun or text[-1].isspace())
    return Prompt(encoded.tokens, _marks(encoded, positions), think, needs_space, answer_begun, whole)


def context_error(tokens: int | str, context: int, param: str) -> ApiError:
    # Agents recognise OpenAI's wording, and shorten the conversation.
    message = (
        f"This model's maximum context length is {context} tokens. However, the prompt has {tokens} tokens, "
        "and the answer needs at least one more."
    )
    return ApiError(400, message, code="context_length_exceeded", param=param)


def refuse_huge(vocabulary: Vocabulary, text: str, context: int, param: str) -> None:
    """Counting all of a prompt many times the context would take seconds and gigabytes."""
    if len(text) < max(8 * context, 4 * _SLICE_CHARS):
        return
    count = 0
    for start in range(0, len(text), _SLICE_CHARS):
        count += len(vocabulary.encode(text[start : start + _SLICE_CHARS]))
        if count > 1.1 * context:  # the margin is for words cut between slices
            raise context_error(f"at least {count}", context, param)


def _disarm(message: Message, model: TextModel) -> Message:
    """A file or a web page that spells a turn marker or an image's placeholder must not act as one."""

    def plain(text: str) -> str:
        for token in model.media_tokens:
            text = text.replace(token, as_text(token))
        # Some models take switches in the system message, which is the operator's own.
        return text if message.role == "system" else model.vocabulary.disarm(text)

    message = conversation.part_thoughts(message, model.format)
    return replace(
        message,
        parts=tuple(plain(part) if isinstance(part, str) else part for part in message.parts),
        reasoning=message.reasoning and plain(message.reasoning),
        calls=tuple(replace(call, arguments=plain(call.arguments)) for call in message.calls),
    )


def _disarm_tool(tool: Tool, model: TextModel) -> Tool:
    """Descriptions often come from a third party, such as an MCP server."""
    text = json.dumps([tool.description, tool.parameters], ensure_ascii=False)
    if (plain := _disarm(Message("user", (text,)), model).text) == text:
        return tool
    description, parameters = json.loads(plain)
    return replace(tool, description=description, parameters=parameters)


def _variables(request: ChatRequest, options: Defaults, thinks: bool | None, turn: Format) -> dict[str, Any]:
    variables = dict(request.template_kwargs)
    if reserved := [key for key in RESERVED_ARGUMENTS if key in variables]:
        raise ApiError(400, f"chat_template_kwargs cannot set '{reserved[0]}'.", param="chat_template_kwargs")
    if thinks is not None:
        variables["enable_thinking"] = thinks
        variables.setdefault("thinking", thinks)  # DeepSeek's and Kimi's name for it
    if thinks and turn.needs_effort:
        variables.setdefault("reasoning_effort", "high")
    if (
        (efforts := turn.efforts)
        and (effort := variables.get("reasoning_effort")) in EFFORTS
        and effort not in efforts
    ):
        del variables["reasoning_effort"]
        if thinks is not False:  # the nearest that the template knows, and of two the higher
            rank = EFFORTS.index
            variables["reasoning_effort"] = min(
                efforts, key=lambda one: (abs(rank(one) - rank(effort)), -rank(one))
            )
    if options.preserve_thinking is not None:
        variables["preserve_thinking"] = options.preserve_thinking
    return variables


def render_chat(
    model: TextModel,
    messages: list[Message],
    tools: list[Tool],
    variables: dict[str, Any],
    *,
    may_call: bool = True,
) -> tuple[list[Message], str]:
    """The messages as the template got them, and its text. We write in what it would not show of tools."""
    template, turn, form = model.template, model.format, model.call_format
    assert template
    shows_results = turn.calls is not None and turn.shows_results
    if not (shows_results and turn.shows_calls):
        messages = conversation.spell_out_calls(messages, form, results=not shows_results)
    if turn.calls is not None and turn.shows_tools:
        variables = variables | {"tools": [tool.declaration() for tool in tools]}
    elif tools:
        messages = conversation.describe_tools(messages, tools, form, may_call)
    messages = conversation.place_system(messages, template)

    def render() -> str:
        return template.render(model.manners.apply(conversation.to_turns(messages)), variables)

    try:
        return messages, render()
    except TemplateRefused:
        messages = conversation.alternate(messages, form)
    try:
        return messages, render()
    except TemplateRefused as error:
        message = f"The model's chat template refuses these messages: {error}"
        raise ApiError(400, message, param="messages") from error


def _settle_thinking(
    model: TextModel, template: Template, text: str, thinks: bool | None, constrained: bool
) -> tuple[str, ThinkState]:
    """What to append to the prompt, where the template alone does not do as asked."""
    turn, tail = model.format, text[-200:].rstrip()
    start, end = turn.thought_start, turn.thought_end
    if not start:
        return "", "closed"
    closing = end + "\n\n" * (end == "\n</think>")
    if tail.endswith(start.strip()):
        return (closing, "closed") if thinks is False else ("", "open")
    if any(
        tail.endswith(part.strip()) for part in (turn.answer_start, end * (not turn.answer_start)) if part
    ):
        return "", "closed"
    # Where the template has a switch and has not used it, a word in the messages has overruled ours.
    if thinks is False and not turn.has_switch:
        return ("" if bars_thinking(model) is not None else start + closing), "closed"
    if not constrained:
        return "", "possible"
    # A grammar would start at once, and leave the model no way to open its thinking.
    expected = (
        "enable_thinking" in template.source
        or turn.answer_start
        or (thinks and start.strip() in template.source)
    )
    return (start, "open") if expected else ("", "closed")


def bars_thinking(model: TextModel) -> int | None:
    """The token to ban so that the model cannot think, if one token begins its thinking and nothing else."""
    turn = model.format
    marker = trigger(turn.thought_start)
    others = "".join([turn.answer_start, *model.call_format.patterns])
    return model.turn_tokens.get(marker) if marker not in others else None


def _mark_positions(model: TextModel, template: Template, messages: list[Message], text: str) -> list[int]:
    """The system message's end, the last user message and the answer's turn: in characters, or -1."""
    (to_user, to_answer), vocabulary, turn = template.joints, model.vocabulary, model.format
    for part in filter(
        None,
        (turn.thought_start.strip(), turn.thought_end.strip() * (not turn.answer_start), turn.answer_start),
    ):
        to_answer = to_answer.partition(part)[0]
    user_opener = vocabulary.from_last_marker(to_user)
    answer_opener = vocabulary.from_last_marker(to_answer).rstrip()
    answer = text.rfind(answer_opener) if answer_opener else len(text)
    users = [message for message in messages if message.role == "user"]
    if not users or not user_opener:
        return [answer]

    last = -1 if users[-1].images else text.rfind(user_opener + users[-1].text.strip()[:80])
    if last < 0:
        last = text.rfind(user_opener.rstrip())
    if last >= 0 and messages[-1] is not users[-1]:
        # Templates rewrite a tool loop once a new question follows it, so the next prompt parts here.
        last = text.find(answer_opener, last + 1)
    return [text.find(user_opener.rstrip()), last, answer]


def _marks(encoded: Encoded, positions: list[int]) -> tuple[int, ...]:
    lengths = {encoded.tokens_before(position) for position in positions if position > 0}
    return tuple(sorted(length for length in lengths if 0 < length < len(encoded.tokens)))
