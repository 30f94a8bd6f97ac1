"""From a request to what the worker is asked, and to the rules by which its tokens are read."""

import logging
import secrets
from dataclasses import dataclass, replace
from functools import lru_cache

import msgspec

from paceline.config.settings import Defaults, Limits
from paceline.engines.messages import Request, Sampling, Sparse, Thinking
from paceline.server.chat.conversation import leave_out_images
from paceline.server.chat.infill import infill_prompt
from paceline.server.chat.model import TextModel, text_model
from paceline.server.chat.prompt import (
    Prompt,
    bars_thinking,
    chat_prompt,
    context_error,
    raw_prompt,
    refuse_huge,
)
from paceline.server.chat.reader import ReadRules
from paceline.server.chat.request import ChatRequest, Image, Message, layered
from paceline.server.chat.tools.grammar import Wanted, build_grammar
from paceline.server.chat.tools.parser import CallRules
from paceline.server.chat.vocabulary import SEAM
from paceline.server.errors import ApiError
from paceline.server.formats.description import Format
from paceline.server.pool import Served

log = logging.getLogger(__name__)

_BANNED = -1e9
_SEED_STEP = 0x9E3779B97F4A7C15  # between choices, so that seeds 1 and 2 share none
_MAX_STOPS, _MAX_STOP_CHARS = 256, 1024
_SPARSE_KEEP, _SPARSE_THRESHOLD = 0.2, 4096


@dataclass(frozen=True)
class Plan:
    model: TextModel
    prompts: list[Prompt]
    rules: ReadRules
    work: list[Request]  # for each prompt, its n choices; without images
    images: list[Image]  # those that the model is shown


def check_count(limits: Limits, key: str, what: str, count: int) -> None:
    if count > (limit := getattr(limits, key)):
        message = f"The request has {count} {what}; the limit is {limit} (limits.{key})."
        raise ApiError(400, message, code="limit_exceeded", param="messages" if key == "images" else key)


def check_limits(request: ChatRequest, limits: Limits) -> None:
    check_count(limits, "messages", "messages", len(request.messages))
    check_count(limits, "tools", "tools", len(request.tools))
    check_count(limits, "n", "choices", request.choices)
    check_count(limits, "images", "images", sum(len(message.images) for message in request.messages))
    if len(request.stop) > _MAX_STOPS or any(len(stop) > _MAX_STOP_CHARS for stop in request.stop):
        message = f"The limit is {_MAX_STOPS} stop strings of {_MAX_STOP_CHARS} characters each."
        raise ApiError(400, message, code="limit_exceeded", param="stop")
    if not request.messages and not request.prompts:
        raise ApiError(400, "The request has no messages.", param="messages")
    if request.continue_last and (len(request.messages) < 2 or request.messages[-1].role != "assistant"):
        raise ApiError(400, "Only an assistant's answer to a message can be continued.", param="messages")


def make_plan(served: Served, request: ChatRequest, *, fit: bool = True) -> Plan:
    """Blocks, so run it in a thread. `fit=False` allows a prompt over the context, to count its tokens."""
    if served.task != "chat":
        kind, route = (
            ("a reranker", "rerank") if served.task == "reranker" else ("an embedding model", "embeddings")
        )
        message = f"{served.name} is {kind}, and cannot answer. Use /v1/{route}."
        raise ApiError(400, message, code="model_not_supported", param="model")
    model = text_model(served.path, served.model_id, served.chat_template, served.mmproj)
    vocabulary, context = model.vocabulary, served.max_context
    options = layered(request.options, served.defaults, model.defaults)
    if options.thinking_budget == 0:
        options = layered(Defaults(enable_thinking=False), options)
    request = _with_defaults(request, options)
    if not model.takes_images:
        request = replace(request, messages=leave_out_images(request.messages))
    if images := [image for message in request.messages for image in message.images]:
        if not model.takes_images:
            raise no_images(served, model.why_no_images)
        request = _keep_parts_apart(request, model)
    _warn_unusable(served, model, options)

    wanted, stops = _settle_tools(model, request), model.stop_tokens
    calls, turn = wanted.calls, Format() if request.prompts else model.format
    if request.suffix:
        prompts, ends = _infills(served, model, request)
        stops = (*stops, *ends)
    elif request.prompts:
        prompts = [raw_prompt(model, prompt, context) for prompt in request.prompts]
    else:
        bound = bool(wanted.schema is not None or wanted.own or wanted.forbidden or (calls and calls.bound))
        prompts = [chat_prompt(model, request, options, context=context, constrained=bound)]
    markers = model.turn_tokens | (model.call_tokens if calls else {})
    tokens = model.turn_tokens | model.call_tokens
    grammar = build_grammar(
        wanted, turn, begun=prompts[0].answer_begun, tokens=tokens, stops=frozenset(stops)
    )
    longest = max(len(prompt.tokens) for prompt in prompts)
    if fit and longest >= context:
        raise context_error(longest, context, "prompt" if request.prompts else "messages")

    banned = _banned(model, prompts[0], wanted, options) if request.messages else []
    sampling = _sampling(request, options, vocabulary.size, [*banned, *model.never_sampled])
    ceiling = served.defaults.priority or 0
    work = [
        Request(
            id=secrets.token_hex(12),
            prompt=prompt.tokens,
            adapter=served.adapter,
            max_tokens=min(options.max_tokens or context, context - len(prompt.tokens)),
            sampling=msgspec.structs.replace(sampling, seed=(sampling.seed + index * _SEED_STEP) % 2**64),
            stop_tokens=() if request.ignore_eos else stops,
            grammar=grammar,
            thinking=_thinking(model, prompt, options),
            top_logprobs=request.top_logprobs,
            score_prompt=request.score_prompt,
            progress=request.progress,
            marks=prompt.marks,
            sparse=_sparse(request, prompt, options),
            priority=min(options.priority or 0, ceiling),
            has_tools=bool(request.tools),
            reuse=request.reuse,
        )
        for prompt in prompts
        for index in range(request.n)
    ]
    # Control tokens have no text, except those that the reader looks for.
    shown = model.turn_tokens if request.prompts else markers
    hidden = (vocabulary.control - {*shown.values()}) | frozenset(stops)
    by_id = {id: text for text, id in markers.items()}
    rules = ReadRules(
        vocabulary=vocabulary,
        hidden=hidden,
        markers=by_id,
        turn=turn,
        calls=calls,
        stop=request.stop,
        # Who ignores the end token wants an exact length, so only their own word turns the guard on.
        loop_guard=bool((request.options if request.ignore_eos else options).loop_guard),
    )
    return Plan(model, prompts, rules, work, images)


def _with_defaults(request: ChatRequest, options: Defaults) -> ChatRequest:
    messages = request.messages
    if options.system_prompt and messages and messages[0].role != "system":
        messages = (Message("system", (options.system_prompt,)), *messages)
    seed = options.seed if request.seed is None else request.seed
    stop = request.stop or options.stop or ()
    arguments = (options.chat_template_kwargs or {}) | request.template_kwargs
    seed = None if seed == -1 else seed
    return replace(request, messages=messages, seed=seed, stop=stop, template_kwargs=arguments)


def _infills(served: Served, model: TextModel, request: ChatRequest) -> tuple[list[Prompt], list[int]]:
    prompts, ends, suffix = [], list[int](), request.suffix or ""
    for prefix in request.prompts:
        if not isinstance(prefix, str):
            raise ApiError(400, "A prompt with a suffix must be text, not tokens.", param="prompt")
        refuse_huge(model.vocabulary, prefix + suffix, served.max_context, "prompt")
        tokens, ends = infill_prompt(model, served.name, prefix, suffix)
        prompts.append(Prompt(tokens))
    return prompts, ends


def no_images(served: Served, reason: str) -> ApiError:
    message = f"{served.name} takes no images{reason and ': '}{reason}."
    return ApiError(400, message, code="images_not_supported", param="messages")


def _keep_parts_apart(request: ChatRequest, model: TextModel) -> ChatRequest:
    """Beside an image, the template joins a message's texts. Two must not spell a placeholder together."""
    begun = tuple(token[:size] for token in model.media_tokens for size in range(1, len(token)))

    def closed(part: str | Image) -> str | Image:
        return part + SEAM if isinstance(part, str) and part.rstrip().endswith(begun) else part

    messages = (replace(message, parts=tuple(map(closed, message.parts))) for message in request.messages)
    return replace(request, messages=tuple(messages))


def _settle_tools(model: TextModel, request: ChatRequest) -> Wanted:
    tools = {tool.name: tool for tool in request.tools}
    if len(tools) < len(request.tools):
        names = [tool.name for tool in request.tools]
        twice = next(name for name in tools if names.count(name) > 1)
        raise ApiError(400, f"Two tools are named '{twice}'.", param="tools")
    if request.allowed_tools is not None:
        if unknown := [name for name in request.allowed_tools if name not in tools]:
            raise ApiError(400, f"tool_choice names '{unknown[0]}', which is no tool.", param="tool_choice")
        tools = {name: tools[name] for name in request.allowed_tools}
    required = request.tool_choice == "required"
    if required and not tools:
        raise ApiError(400, "tool_choice requires a call, but there are no tools.", param="tool_choice")

    calls, shaped = None, request.schema is not None or request.grammar is not None
    if tools and request.tool_choice != "none":
        exact = frozenset(name for name, tool in tools.items() if required or tool.strict)
        calls = CallRules(
            format=model.call_format,
            tools=tools,
            exact=exact,
            required=required,
            parallel=request.parallel_calls,
            bound=bool(exact) or shaped or request.allowed_tools is not None,
            first_only=shaped,
        )
    return Wanted(
        calls, request.schema, request.grammar, model.call_format if request.tools and not calls else None
    )


def _banned(model: TextModel, prompt: Prompt, wanted: Wanted, options: Defaults) -> list[int]:
    """A call's opener, and a thought's where the prompt has no closed one to say that thinking is off."""
    opener = model.call_format.opener
    banned = [model.call_tokens.get(opener)] if wanted.forbidden and opener not in model.turn_tokens else []
    if options.enable_thinking is False and prompt.think == "closed":
        end = model.vocabulary.encode(model.format.thought_end.strip())[:1]
        banned += [] if set(end) & set(prompt.tokens[-4:]) else [bars_thinking(model)]
    return [token for token in banned if token is not None]


def _sampling(request: ChatRequest, options: Defaults, size: int, banned: list[int]) -> Sampling:
    if unknown := [token for token in request.logit_bias if not 0 <= token < size]:
        raise ApiError(400, f"Token {unknown[0]} is outside 0 to {size - 1}.", param="logit_bias")
    given = {key: value for key, value in options if key in Sampling.__struct_fields__ and value is not None}
    given.pop("seed", None)
    given["top_k"] = min(given.get("top_k", 0), size)
    return Sampling(
        seed=secrets.randbits(64) if request.seed is None else request.seed,
        logit_bias=request.logit_bias | dict.fromkeys(banned, _BANNED),
        **given,
    )


def _sparse(request: ChatRequest, prompt: Prompt, options: Defaults) -> Sparse | None:
    keep, threshold, own = options.sparse_prefill_keep, options.sparse_prefill_threshold, request.options
    if not options.sparse_prefill:
        if own.sparse_prefill is None and (
            own.sparse_prefill_keep or own.sparse_prefill_threshold is not None
        ):
            message = "sparse_prefill_keep and sparse_prefill_threshold need sparse_prefill to be true."
            raise ApiError(400, message, param="sparse_prefill")
        return None
    return Sparse(
        keep=keep or _SPARSE_KEEP,
        threshold=_SPARSE_THRESHOLD if threshold is None else threshold,
        whole=prompt.instructions,
        required=bool(own.sparse_prefill),
    )


def _thinking(model: TextModel, prompt: Prompt, options: Defaults) -> Thinking | None:
    if prompt.think == "closed":
        return None
    encode, markers, budget = model.vocabulary.encode, model.turn_tokens.values(), options.thinking_budget
    start, end = model.format.thought_start.strip(), model.format.thought_end.strip()
    opening, closing = encode(start), encode(end)
    margin = encode("\n")[-1:] if model.format.thought_end.startswith("\n") else []
    return Thinking(
        opened=prompt.think == "open",
        start=tuple(opening) if opening[0] in markers else start,
        end=closing[0] if closing[0] in markers else end,
        budget=None if budget is None else min(budget, 2**31),
        closing=(*margin, *closing),
    )


def _warn_unusable(served: Served, model: TextModel, options: Defaults) -> None:
    if options.enable_thinking and not model.format.thought_start:
        _warn_once(f"Thinking was asked of {served.model_id}, which does not think.")
    if options.preserve_thinking and model.template and "preserve_thinking" not in model.template.source:
        _warn_once(f"preserve_thinking has no effect on {served.model_id}: its chat template lacks it.")


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    log.warning(message)
