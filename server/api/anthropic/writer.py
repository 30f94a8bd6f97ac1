"""A message and its stream events."""

import secrets
from collections.abc import Iterator

from paceline.server.api.anthropic.content import sign
from paceline.server.api.blocks import Block, Blocks, Closed, Grown, Opened
from paceline.server.api.errors import anthropic_error
from paceline.server.api.relay import Json
from paceline.server.chat import events as ev
from paceline.server.errors import ApiError

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_PING = {"type": "ping"}


def _usage(prompt: int, cached: int, output: int) -> Json:
    """Here the input's three counts add up to the prompt."""
    return {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
    }


class MessageWriter:
    def __init__(self, model: str, *, omit_thinking: bool) -> None:
        self._omit, self._blocks, self._begun = omit_thinking, Blocks(), False
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def whole(self) -> Json:
        return self._message

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield anthropic_error(error)

    def write(self, event: ev.Event) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            counts = (event.prompt_tokens, event.cached_tokens) if isinstance(event, ev.Begun) else (0, 0)
            yield {"type": "message_start", "message": self._message | {"usage": _usage(*counts, 0)}}
        match event:
            case ev.Waiting():
                yield _PING
            case ev.Ended():
                stopped = event.stop if event.reason == "stop" else None
                reason = _STOP_REASONS[event.reason] if stopped is None else "stop_sequence"
                self._message |= {"stop_reason": reason, "stop_sequence": stopped}
            case ev.Done(total, timings):
                usage = (
                    _usage(total.prompt_tokens, total.cached_tokens, total.completion_tokens)
                    | total.skipped()
                )
                usage["output_tokens_details"] = {"thinking_tokens": total.reasoning_tokens}
                self._message |= {"usage": usage, "timings": timings}
                delta = {key: self._message[key] for key in ("stop_reason", "stop_sequence")}
                yield {"type": "message_delta", "delta": delta, "usage": usage, "timings": timings}
                yield {"type": "message_stop"}
        for step in self._blocks.steps(event):
            match step:
                case Opened(block):
                    content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
                    yield {"type": "content_block_start", "index": block.index, "content_block": content}
                case Grown(block, _) if self._omit and block.kind == "reasoning":
                    yield _PING
                case Grown(block, text):
                    yield _delta(block, *_DELTAS[block.kind], text)
                case Closed(block):
                    self._message["content"].append(content := self._content(block))
                    if block.kind == "reasoning":
                        yield _delta(block, "signature_delta", "signature", content["signature"])
                    yield {"type": "content_block_stop", "index": block.index}

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments()}
        signature = sign(block.text, carry=self._omit)
        return {"type": "thinking", "thinking": "" if self._omit else block.text, "signature": signature}


def _delta(block: Block, kind: str, field: str, value: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: value}}
