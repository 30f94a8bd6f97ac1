"""The one event stream, which every dialect translates from.

A stream is `Begun`, then for each choice its pieces and an `Ended`, then `Done`. `Waiting` may come
at any point, even first. Choices interleave; one choice's calls come one after another, and its
`Reasoning` before anything else. A failure is an ApiError raised by the stream.
"""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Waiting:
    """Nothing has happened for `keepalive_s`."""


@dataclass(frozen=True)
class Begun:
    """A worker has taken the request. The counts are those of the first prompt."""

    prompt_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class PromptProgress:
    """How far the first prompt has been read, in llama.cpp's terms. Sent only under `progress`."""

    total: int
    cache: int
    processed: int  # the cached tokens included
    time_ms: int


@dataclass
class Reasoning:
    text: str
    choice: int = 0
    drafted: bool = False  # it came from accepted draft tokens; set only under `mark_drafts`


@dataclass
class Text:
    text: str
    choice: int = 0
    drafted: bool = False


@dataclass
class CallBegun:
    index: int  # among its choice's calls
    id: str
    name: str
    choice: int = 0
    drafted: bool = False


@dataclass
class Arguments:
    """More of the latest call's arguments. Joined they are a JSON object, unless the limit cut the call."""

    index: int
    text: str
    choice: int = 0
    drafted: bool = False


@dataclass(frozen=True)
class TokenScore:
    data: bytes  # a token need not be whole characters
    logprob: float | None  # nothing predicts a prompt's first token
    top: tuple["TokenScore", ...] = ()

    @property
    def text(self) -> str:
        return self.data.decode(errors="backslashreplace")


@dataclass(frozen=True)
class Scored:
    """The logprobs of the tokens behind the pieces that follow, or of a whole prompt, before any piece."""

    tokens: list[TokenScore]
    choice: int = 0
    prompt: bool = False


@dataclass(frozen=True)
class Ended:
    reason: FinishReason
    stop: str | None = None  # the stop string that ended it
    choice: int = 0
    looped: bool = False  # the loop guard ended it, and the reason is "length"


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    skipped_tokens: int = 0  # of the prompt, by sparse prefill

    def skipped(self) -> dict[str, int]:
        """A field that no dialect has, so it is there only when it says something."""
        return {"skipped_tokens": self.skipped_tokens} if self.skipped_tokens else {}


@dataclass(frozen=True)
class Timings:
    """With llama.cpp's names and meanings, then ours."""

    prompt_n: int  # computed, not taken from the cache
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    cache_n: int
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    draft_n: int
    draft_n_accepted: int
    engine: str
    rounds: int
    resumes: int
    skipped_n: int
    looped: bool = False  # the loop guard ended a choice


@dataclass(frozen=True)
class Done:
    usage: Usage
    timings: Timings


Piece = Reasoning | Text | CallBegun | Arguments
Event = Waiting | Begun | PromptProgress | Piece | Scored | Ended | Done
