"""What chat completions and completions share: their sampling fields, and the frame around their choices."""

import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import AliasChoices, Field

from paceline.config.settings import Defaults
from paceline.server.api.errors import openai_error
from paceline.server.api.transport import Body, chat_of, json_response, sse, streamed_reply, whole_reply
from paceline.server.chat import ChatRequest, Choice
from paceline.server.chat import events as ev
from paceline.server.errors import ApiError

Json = dict[str, Any]
ChoiceEvent = ev.Piece | ev.Scored | ev.Ended | ev.Waiting

LOOP_GUARD = "End an answer that is stuck in a loop, as if by its token limit, with `timings.looped` true."


class StreamOptions(Body):
    include_usage: bool = False
    mark_drafts: bool = Field(
        default=False, description="Each chunk's choice says whether its text was `drafted`."
    )


class ProgressField(Body):
    return_progress: bool = Field(False, description="A stream reports the prompt's `prompt_progress`.")


class GenerationBody(Body):
    model: str | None = Field(None, description="A name from /v1/models. Left out, it is the default model.")
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: int | None = Field(None, ge=-1, description="-1 is no limit.")
    max_completion_tokens: int | None = Field(None, ge=-1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 and -1 are off.")
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: int | None = Field(
        None, ge=-1, lt=2**31, description="The penalties count only so many last tokens. -1 is no window."
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="-1 is the same as none.")
    stop: str | list[str] = Field(default_factory=list)
    n: int = Field(1, ge=1)
    ignore_eos: bool = False
    loop_guard: bool | None = Field(None, description=LOOP_GUARD)
    cache_prompt: bool = Field(True, description="False neither reads nor feeds the prefix cache.")
    sparse_prefill: bool | None = Field(
        None,
        validation_alias=AliasChoices("sparse_prefill", "specprefill"),
        description="Read only the parts of a long prompt that a smaller model picks. It changes the answer.",
    )
    sparse_prefill_keep: float | None = Field(
        None, gt=0, le=1, validation_alias=AliasChoices("sparse_prefill_keep", "specprefill_keep_pct")
    )
    sparse_prefill_threshold: int | None = Field(
        None,
        ge=0,
        lt=2**31,
        validation_alias=AliasChoices("sparse_prefill_threshold", "specprefill_threshold"),
    )
    priority: int | None = Field(None, ge=-1000, le=1000, description="May only lower the profile's.")

    def sampling(self, *, may_be_empty: bool = False) -> ChatRequest:
        """A request with these fields alone."""
        field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        if (limit := getattr(self, field)) == 0 and not may_be_empty:
            raise ApiError(400, f"{field} must be at least 1.", code="invalid_value", param=field)
        options = Defaults(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=None if self.top_k is None else max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            repeat_last_n=self.repeat_last_n,
            max_tokens=None if limit in (None, -1) else max(limit, 1),
            priority=self.priority,
            loop_guard=self.loop_guard,
            sparse_prefill=self.sparse_prefill,
            sparse_prefill_keep=self.sparse_prefill_keep,
            sparse_prefill_threshold=self.sparse_prefill_threshold,
        )
        return ChatRequest(
            model=self.model or None,
            options=options,
            seed=None if self.seed == -1 else self.seed,
            logit_bias=self.logit_bias,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
            n=self.n,
            prompt_only=limit == 0,
            reuse=self.cache_prompt,
            mark_drafts=self.stream and self.stream_options.mark_drafts,
        )


class Frame:
    """One reply's id, time and model, around its whole choices or its chunks."""

    def __init__(self, http: Request, request: ChatRequest, id_prefix: str) -> None:
        self._http, self._request = http, request
        name = request.model or chat_of(http).pool.resolve(None).name
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": name,
        }

    async def whole(self, kind: str, write: Callable[[int, Choice], Json]) -> Response:
        reply = await whole_reply(self._http, self._request)
        choices = [{"index": index, **write(index, choice)} for index, choice in enumerate(reply.choices)]
        body = {"object": kind, "choices": choices, "usage": _usage(reply.usage), "timings": reply.timings}
        return json_response(self._head | body)

    async def stream(
        self, kind: str, options: StreamOptions, write: Callable[[int, ChoiceEvent], list[Json]]
    ) -> Response:
        head = self._head | {"object": kind} | ({"usage": None} if options.include_usage else {})

        def chunks(index: int, event: ChoiceEvent, **extra: object) -> bytes:
            """An event may take no chunk, or several. `extra` goes on the last."""
            choices = [
                {"index": index, "logprobs": None, "finish_reason": None, **c} for c in write(index, event)
            ]
            if options.mark_drafts:
                choices = [c | {"drafted": isinstance(event, ev.Piece) and event.drafted} for c in choices]
            return b"".join(
                sse({**head, "choices": [c], **(extra if c is choices[-1] else {})}) for c in choices
            )

        async def translate(events: AsyncIterator[ev.Event]) -> AsyncGenerator[bytes, None]:
            running = list(range(self._request.choices))
            last = ev.Ended("stop")  # the last choice's end waits for the timings
            opened = False
            try:
                async for event in events:
                    if isinstance(event, ev.Done):
                        yield chunks(last.choice, last, timings=event.timings)
                        if options.include_usage:
                            totals = {"usage": _usage(event.usage), "timings": event.timings}
                            yield sse({**head, "choices": [], **totals})
                    elif isinstance(event, ev.Waiting | ev.Begun):
                        # OpenAI's SDK needs the choices to begin in order, each with a chunk that is empty.
                        yield b"".join(chunks(i, ev.Waiting()) for i in running[: 1 if opened else None])
                        opened = True
                    elif isinstance(event, ev.PromptProgress):
                        yield chunks(0, ev.Waiting(), prompt_progress=event)
                    elif isinstance(event, ev.Ended) and len(running) == 1:
                        last = event
                    else:
                        if isinstance(event, ev.Ended):
                            running.remove(event.choice)
                        if data := chunks(event.choice, event):
                            yield data
            except ApiError as error:
                yield sse(openai_error(error))
            yield b"data: [DONE]\n\n"

        return await streamed_reply(self._http, self._request, translate)


def _usage(usage: ev.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens} | usage.skipped(),
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
