"""Texts to vectors. A request is cut into batches, and each is one job for the model's worker.

So clients take turns, and a crash costs only the batch that was running.
"""

import asyncio
import secrets
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

from paceline.config.footprint import ENCODER_TOKENS
from paceline.engines.messages import Finished, Request
from paceline.server.chat.model import text_model
from paceline.server.chat.record import Record
from paceline.server.chat.service import Chat
from paceline.server.chat.vocabulary import Vocabulary
from paceline.server.errors import ApiError
from paceline.server.pool import Lease, Pool, Resumed, Served
from paceline.server.pool.pending import Update

Input = str | list[int]

MAX_INPUTS = 2048  # OpenAI's limit
_MOST_PADDING = 1.25  # the longest input of a batch, over its shortest
TOKEN_CHARS = 128  # more than any token has, so that text past context * this need not be read
_CALLED = {"embedding": ("an embedding model", "Embedding models"), "reranker": ("a reranker", "Rerankers")}


@dataclass(frozen=True)
class Embedded:
    model: str
    vectors: list[bytes]  # little-endian float32
    tokens: int

    def as_lists(self) -> list[list[float]]:
        return [array("f", vector).tolist() for vector in self.vectors]


async def embed(
    chat: Chat, name: str | None, inputs: Sequence[Input], *, truncate: bool, dimensions: int | None
) -> Embedded:
    with chat.tracking() as record:
        served = resolve(chat.pool, name, "embedding")
        record.name, record.model_id = served.name, served.model_id
        check_count(len(inputs), "inputs", "input")
        rows = await asyncio.to_thread(_tokenize, served, inputs, truncate)
        async with chat.pool.lease(served) as lease:
            record.engine, record.started_at = lease.ready.engine, time.monotonic()
            vectors = await encode_rows(lease, record, rows, dimensions=dimensions)
        record.outcome = "stop"
        return Embedded(served.name, vectors, record.prompt_tokens)


def check_count(count: int, things: str, param: str) -> None:
    if count > MAX_INPUTS:
        message = f"The request has {count} {things}; the limit is {MAX_INPUTS}."
        raise ApiError(400, message, code="limit_exceeded", param=param)


async def encode_rows(
    lease: Lease,
    record: Record,
    rows: Sequence[list[int]],
    *,
    types: Sequence[list[int]] = (),
    dimensions: int | None = None,
) -> list[bytes]:
    vectors: dict[int, bytes] = {}
    for batch in batches([len(row) for row in rows]):
        inputs, kinds = [rows[at] for at in batch], [types[at] for at in batch if types]
        *_, last = await run_job(
            lease, record, prompt=[], max_tokens=0, inputs=inputs, token_types=kinds, dimensions=dimensions
        )
        assert isinstance(last, Finished)
        vectors |= zip(batch, last.vectors, strict=True)
        record.prompt_tokens += sum(map(len, inputs))
    return [vectors[index] for index in range(len(rows))]


def batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Indices of inputs of about the same length, so that little of a pass is padding."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        longest = lengths[index]
        full = longest * (len(batch) + 1) > ENCODER_TOKENS
        if batch and (full or longest > _MOST_PADDING * lengths[batch[0]] + 2):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def resolve(pool: Pool, name: str | None, task: Literal["embedding", "reranker"]) -> Served:
    """With no name, the only model for the task, even where a chat model is the default."""

    def can(served: Served) -> bool:
        checkpoint = pool.catalog.entries[served.model_id].checkpoint
        return bool(checkpoint.reranker) if task == "reranker" else checkpoint.task == task

    able = [served for served in pool.listing() if can(served)]
    asked_for = [served for served in able if served.model_id not in pool.catalog.downloaded] or able
    if not name and len({served.model_id for served in asked_for}) == 1:
        return asked_for[0]
    if not can(served := pool.resolve(name)):
        one, many = _CALLED[task]
        names = ", ".join(other.name for other in able) or "none is served"
        message = f"{served.name} is not {one}. {many}: {names}."
        raise ApiError(400, message, code="model_not_supported", param="model")
    return served


async def run_job(lease: Lease, record: Record, **fields: Any) -> list[Update]:
    """All that the worker says to a `Request` of those fields."""
    job = Request(id=secrets.token_hex(12), priority=lease.priority, **fields)
    async with aclosing(lease.generate(job)) as stream:
        updates = [update async for update in stream]
    # Each job is told of every worker lost since the lease began.
    record.resumes = max(record.resumes, sum(isinstance(update, Resumed) for update in updates))
    return updates


def _frame(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """The special tokens that go before and after a text."""
    bare, framed = vocabulary.encode("a"), vocabulary.encode("a", add_special=True)
    start = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def _tokenize(served: Served, inputs: Sequence[Input], truncate: bool) -> list[list[int]]:
    vocabulary, context = text_model(served.path, served.model_id).vocabulary, served.max_context
    before, after = _frame(vocabulary)
    rows = []
    for index, given in enumerate(inputs):
        where, unread = f"input[{index}]", False
        if isinstance(given, str):
            unread = len(given) > context * TOKEN_CHARS
            row = [*before, *vocabulary.encode(given[: context * TOKEN_CHARS]), *after]
        elif not _is_ours(row := given, before, after, vocabulary.size):
            message = (
                f"{where} is not made of this model's tokens, with its special tokens around them. "
                "Send text. In LangChain, set check_embedding_ctx_length=False."
            )
            raise ApiError(400, message, code="invalid_value", param=where)
        if not row:
            raise ApiError(400, f"{where} is empty.", code="invalid_value", param=where)
        if (unread or len(row) > context) and not truncate:
            size = f"{len(given)} characters" if unread else f"{len(row)} tokens"
            message = (
                f"This model's maximum context length is {context} tokens. However, {where} has {size}. "
                "Split it, or set truncate to true."
            )
            raise ApiError(400, message, code="context_length_exceeded", param=where)
        rows.append(row if len(row) <= context else [*row[: max(context - len(after), 1)], *after])
    return rows


def _is_ours(tokens: list[int], before: list[int], after: list[int], size: int) -> bool:
    """Some clients send the ids of OpenAI's tokenizer, whose vectors would be nonsense."""
    framed = tokens[: len(before)] == before and tokens[len(tokens) - len(after) :] == after
    return framed and all(0 <= token < size for token in tokens)
