"""A response and its typed stream events."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from paceline.server.api.blocks import Block, Blocks, Closed, Grown, Opened
from paceline.server.api.errors import openai_error
from paceline.server.api.openai.chat import logprob_entries
from paceline.server.api.relay import Json
from paceline.server.api.responses.tools import CUSTOM_INPUT, Toolbox
from paceline.server.chat import events as ev
from paceline.server.errors import ApiError


class _Prose(NamedTuple):
    """Where an item keeps its one part, and what the part's events are called."""

    field: str
    part_type: str
    part_event: str
    text_event: str


_TEXT = _Prose("content", "output_text", "content_part", "output_text")
_REASONING = _Prose("content", "reasoning_text", "content_part", "reasoning_text")
_SUMMARY = _Prose("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")


def _id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class ResponseWriter:
    def __init__(
        self, echo: Json, toolbox: Toolbox, keep: Callable[[Json], None], *, summarise: bool
    ) -> None:
        """`keep` gets the finished response before the client does, who may continue from it at once."""
        self._toolbox, self._keep = toolbox, keep
        self._prose = {"text": _TEXT, "reasoning": _SUMMARY if summarise else _REASONING}
        self._blocks, self._numbers = Blocks(), itertools.count()
        self._output: list[Json] = []
        self._scores: list[ev.TokenScore] = []  # of the pieces that come next
        self._begun = self._cut = False
        self._response: Json = {
            "id": _id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            **echo,
        }

    def whole(self) -> Json:
        return self._response

    def write(self, event: ev.Event) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield self._event("created", response=self._response)
        match event:
            case ev.Waiting() | ev.Begun():  # a real event, since comments do not reset Codex's idle timer
                yield self._event("in_progress", response=self._response)
            case ev.PromptProgress():
                yield self._event("in_progress", response=self._response, prompt_progress=event)
            case ev.Scored():
                self._scores += event.tokens
            case ev.Ended():
                self._cut = event.reason == "length"
            case ev.Done():
                yield self._finish(event)
        for step in self._blocks.steps(event):
            match step:
                case Opened(block):
                    yield from self._open(block)
                case Grown(block, text):
                    yield from self._grow(block, text)
                case Closed(block):
                    yield from self._close(block)

    def fail(self, error: ApiError) -> Iterator[Json]:
        # OpenAI's SDK raises only for a nested `error`; Codex reads only `response.failed`.
        fields = openai_error(error)
        yield {**fields["error"], **fields, "type": "error", "sequence_number": next(self._numbers)}
        code = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt"
        failure = {"code": "server_error" if error.status >= 500 else code, "message": error.message}
        yield self._event("failed", response=self._response | {"status": "failed", "error": failure})

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        if prose := self._prose.get(block.kind):
            fields[f"{prose.field}_index"] = 0
        return self._event(kind, item_id=self._output[-1]["id"], output_index=block.index, **fields)

    def _new_item(self, block: Block) -> Json:
        if block.kind == "text":
            return {"id": _id("msg"), "type": "message", "role": "assistant", "content": []}
        if block.kind == "reasoning":
            return {"id": _id("rs"), "type": "reasoning", "summary": [], self._prose[block.kind].field: []}
        name, namespace, custom = self._toolbox.origin(block.name)
        call = {"call_id": block.call_id, "name": name} | ({"namespace": namespace} if namespace else {})
        if custom:
            return {"id": _id("ctc"), "type": "custom_tool_call", "input": "", **call}
        return {"id": _id("fc"), "type": "function_call", "arguments": "", **call}

    def _open(self, block: Block) -> Iterator[Json]:
        item: Json = self._new_item(block) | {"status": "in_progress"}
        self._output.append(item)
        yield self._event("output_item.added", output_index=block.index, item=item)
        if prose := self._prose.get(block.kind):
            extra: Json = {"annotations": [], "logprobs": []} if prose is _TEXT else {}
            part = {"type": prose.part_type, "text": "", **extra}
            item[prose.field].append(part)
            yield self._about(block, f"{prose.part_event}.added", part=part)

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        item, scores, self._scores = self._output[-1], self._scores, []
        if prose := self._prose.get(block.kind):
            part, extra = item[prose.field][0], {}
            part["text"] = block.text
            if prose is _TEXT:
                extra["logprobs"] = logprob_entries(scores)
                part["logprobs"] += extra["logprobs"]
            yield self._about(block, f"{prose.text_event}.delta", delta=text, **extra)
        elif item["type"] == "function_call":
            item["arguments"] = block.text
            yield self._about(block, "function_call_arguments.delta", delta=text)
        else:
            value = block.arguments().get(CUSTOM_INPUT)
            if isinstance(value, str) and (delta := value[len(item["input"]) :]):
                item["input"] = value
                yield self._about(block, "custom_tool_call_input.delta", delta=delta)

    def _close(self, block: Block) -> Iterator[Json]:
        item = self._output[-1]
        if prose := self._prose.get(block.kind):
            part = item[prose.field][0]
            extra = {"logprobs": part["logprobs"]} if prose is _TEXT else {}
            yield self._about(block, f"{prose.text_event}.done", text=block.text, **extra)
            yield self._about(block, f"{prose.part_event}.done", part=part)
        elif item["type"] == "function_call":
            yield self._about(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        else:
            if not isinstance(block.arguments().get(CUSTOM_INPUT), str) and not block.cut:
                item["input"] = block.text  # all that the model wrote, so that the tool can say what is wrong
                yield self._about(block, "custom_tool_call_input.delta", delta=block.text)
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        item["status"] = "incomplete" if block.cut else "completed"
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _finish(self, done: ev.Done) -> Json:
        usage, status = done.usage, "incomplete" if self._cut else "completed"
        self._response |= {
            "status": status,
            "completed_at": None if self._cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
                | usage.skipped(),
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "timings": done.timings,
        }
        self._keep(self._response)
        return self._event(status, response=self._response)
