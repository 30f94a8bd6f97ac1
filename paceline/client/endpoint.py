"""A streaming client for any OpenAI-compatible server, which times what it receives."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httpx

from paceline.client.errors import EvalError, RequestError

Body = dict[str, Any]
LOOPBACK = ("127.0.0.1", "localhost", "::1", "0.0.0.0")
# A low-priority request may wait long for its turn, and not every server sends keep-alives.
TIMEOUT = httpx.Timeout(3600, connect=10)
# Paceline's codes for an answer that was ended through no fault of its question.
PASSING = ("shutdown", "shutting_down", "model_changed", "model_busy", "crash_loop")


@dataclass
class Call:
    name: str = ""
    arguments: str = ""


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: dict[int, Call] = field(default_factory=dict)
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    scored_tokens: int = 0  # those whose logprobs have come so far
    timings: dict[str, Any] = field(default_factory=dict)
    first_token_s: float = 0.0  # this and the next count from the moment of sending
    time_s: float = 0.0

    @property
    def output(self) -> str:
        """All that the model wrote."""
        return self.reasoning + self.text + "".join(f"{c.name}({c.arguments})" for c in self.calls.values())

    def absorb(self, chunk: Body, now: float) -> None:
        self.timings = chunk.get("timings") or self.timings
        if usage := chunk.get("usage"):
            self.prompt_tokens = usage["prompt_tokens"]
            self.output_tokens = usage["completion_tokens"]
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self.cached_tokens = cached or self.timings.get("cache_n") or 0
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            self.text += delta.get("content") or choice.get("text") or ""
            self.reasoning += delta.get("reasoning_content") or delta.get("reasoning") or ""
            for part in delta.get("tool_calls") or ():
                call = self.calls.setdefault(part.get("index", len(self.calls)), Call())
                function = part.get("function") or {}
                call.name += function.get("name") or ""
                call.arguments += function.get("arguments") or ""
            self.scored_tokens += len((choice.get("logprobs") or {}).get("content") or ())
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            if not self.first_token_s and (self.text or self.reasoning or self.calls or self.finish_reason):
                self.first_token_s = now
            self.time_s = now


class Endpoint:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self.api_key, self.model = api_key, model
        try:
            parts = urlsplit(self.url)
            self.port = parts.port
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
        except ValueError:
            raise EvalError(f"{url!r} is not a URL such as http://127.0.0.1:8000") from None
        self.local = parts.hostname in LOOPBACK
        self._http = httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=TIMEOUT,
            # A connection for each request: ik_llama.cpp closes one after a stream, and does not say so.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not self.local,
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def get(self, path: str) -> Any:
        try:
            response = await self._http.get(path, timeout=30)
            await self._check(response)
            return response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise RequestError(f"no answer from {self.url}{path}: {error or type(error).__name__}") from None

    async def models(self) -> list[Body]:
        listing = await self.get("/v1/models")
        if not isinstance(listing, dict) or not isinstance(listing.get("data"), list):
            raise EvalError(f"{self.url}/v1/models is not an OpenAI model list")
        return list(listing["data"])

    async def ask(self, body: Body, watch: Callable[[Reply], None] | None = None) -> Reply:
        """Sends a chat request, or a completion request if the body has a `prompt`. `watch` sees it grow."""
        path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        if self.model:
            body["model"] = self.model
        reply, start = Reply(), time.perf_counter()
        try:
            async with self._http.stream("POST", path, json=body) as response:
                await self._check(response)
                async for line in response.aiter_lines():
                    if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                        continue
                    chunk = json.loads(line[5:])
                    if "error" in chunk:
                        raise RequestError(
                            f"{self.url} gave up on an answer: {_message(chunk)}", _status(chunk)
                        )
                    reply.absorb(chunk, time.perf_counter() - start)
                    if watch:
                        watch(reply)
        except httpx.HTTPError as error:
            raise RequestError(f"no answer from {self.url}: {error or type(error).__name__}") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise EvalError(f"{self.url} sent a chunk that is not in OpenAI's format: {error!r}") from None
        if reply.finish_reason is None:
            raise RequestError(f"{self.url} ended a stream without finishing the answer")
        return reply

    async def _check(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        await response.aread()
        try:
            message = _message(response.json())
        except ValueError:
            message = response.text[:300]
        wait = response.headers.get("retry-after", "")
        status = response.status_code
        raise RequestError(
            f"{self.url} answered {status}: {message}", status, float(wait) if wait.isdecimal() else None
        )


def _status(chunk: Body) -> int:
    """What an error inside a stream would have had, had it come before the stream began."""
    return 503 if isinstance(error := chunk["error"], dict) and error.get("code") in PASSING else 500


def _message(body: object) -> str:
    while isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        body = inner
    return str(body)[:500]
