"""Requests in flight: all that is needed to go on with them in another worker."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from paceline.config.footprint import FILE_BYTES
from paceline.engines.messages import (
    Cancel,
    Command,
    Failed,
    Finished,
    Prefilled,
    Request,
    RequestEvent,
    Started,
    Submit,
    Tokens,
)
from paceline.server.errors import ApiError
from paceline.server.pool.blame import Record

NO_RETRY = {"x-should-retry": "false"}  # the SDKs would otherwise send it twice more
_FILE_SHARE = 0.25  # of the requests' memory, that their image files may take


@dataclass(frozen=True)
class Resumed:
    """The worker was lost, and the request goes on in a new one."""

    id: str


Update = Started | Prefilled | Tokens | Finished | Resumed


class PendingRequest:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.generated = list(request.generated)
        self.file_bytes = sum(map(len, request.images))
        self.record = Record()
        self.started = False
        self._read = 0  # tokens of the prompt that the client has been told of
        self.ticket: str | None = None  # its id in the present worker; None while it is held back
        # Never waited on by the worker's reader, so a slow client holds nobody up. max_tokens bounds it.
        self.updates: asyncio.Queue[Update | ApiError] = asyncio.Queue()

    def prefilled(self, event: Prefilled) -> None:
        """A new worker reads the prompt again, in other chunks. Only what is news is passed on."""
        if event.done <= self._read:
            return
        logprobs = event.logprobs
        if logprobs is not None:  # a row scores the token after it, so the last row scores none
            news = min(event.done, len(self.request.prompt) - 1) - self._read
            logprobs = logprobs[len(logprobs) - news :]
        self._read = event.done
        self.updates.put_nowait(Prefilled(id=self.request.id, done=event.done, logprobs=logprobs))

    def ending(self) -> Finished | None:
        """For a worker that died between an answer's last token and its Finished."""
        if self.generated and self.generated[-1] in self.request.stop_tokens:
            return Finished(self.request.id, "stop")
        if self.started and len(self.generated) >= self.request.max_tokens:
            return Finished(self.request.id, "length")
        return None


class PendingRequests:
    """One model's unfinished requests, oldest first, and which of them its worker has."""

    def __init__(self) -> None:
        self._all: dict[PendingRequest, None] = {}
        self._submitted: dict[str, PendingRequest] = {}
        self._send: Callable[[Command], None] | None = None
        self._file_bytes = FILE_BYTES  # of images that the worker may be given at once
        self._tickets = itertools.count(1)

    def __len__(self) -> int:
        return len(self._all)

    @property
    def submitted(self) -> int:
        return len(self._submitted)

    def add(self, pending: PendingRequest) -> None:
        self._all[pending] = None
        self._dispatch()

    def remove(self, pending: PendingRequest) -> None:
        if pending in self._all:
            del self._all[pending]
            self._withdraw(pending)
            self._dispatch()

    def fail(self, pending: PendingRequest, error: ApiError) -> None:
        pending.updates.put_nowait(error)
        self.remove(pending)

    def fail_all(self, error: ApiError) -> None:
        requests, self._all = self._all, {}
        for pending in requests:
            self._withdraw(pending)
            pending.updates.put_nowait(error)

    def attach(self, send: Callable[[Command], None], request_bytes: int = 0) -> None:
        self._send, self._file_bytes = send, FILE_BYTES + int(_FILE_SHARE * request_bytes)
        self._dispatch()

    def detach(self, tickets: tuple[str, ...] = ()) -> list[PendingRequest]:
        """The worker is gone. Returns the unfinished requests among `tickets`, which it last worked on.

        If it had named none, it died while taking requests in, and any of them may be the cause.
        """
        active = [
            self._submitted[ticket] for ticket in tickets or self._submitted if ticket in self._submitted
        ]
        self._send, self._submitted = None, {}
        for pending in list(self._all):
            pending.ticket = None
            if ending := pending.ending():
                pending.updates.put_nowait(ending)
                del self._all[pending]
        return [pending for pending in active if pending in self._all]

    def announce_resume(self) -> None:
        for pending in self._all:
            pending.updates.put_nowait(Resumed(pending.request.id))

    def deliver(self, event: RequestEvent) -> None:
        if (pending := self._submitted.get(event.id)) is None:
            return  # cancelled while this was on its way
        if isinstance(event, Tokens):
            suspect = pending.record.suspect
            pending.generated += event.tokens
            pending.record.advanced(len(event.tokens))
            pending.updates.put_nowait(replace(event, id=pending.request.id))
            if suspect and not pending.record.suspect and not pending.ending():
                self._dispatch()
        elif isinstance(event, Prefilled):
            pending.prefilled(event)
        elif isinstance(event, Started):
            if not pending.started:  # a resume's cache hit is not the client's
                pending.started = True
                if sparse := pending.request.sparse:  # a resume must read the same tokens
                    own = replace(sparse, kept=event.kept) if event.kept else None
                    pending.request = replace(pending.request, sparse=own)
                pending.updates.put_nowait(replace(event, id=pending.request.id))
        else:
            del self._submitted[event.id]
            pending.ticket = None
            last = _error(event) if isinstance(event, Failed) else replace(event, id=pending.request.id)
            pending.updates.put_nowait(last)
            self.remove(pending)

    def _dispatch(self) -> None:
        """Gives the worker every request that fits; or, while there are suspects, one of those alone."""
        if self._send is None:
            return
        wanted = list(self._all)
        if suspects := [pending for pending in wanted if pending.record.suspect]:
            wanted = [min(suspects, key=lambda pending: (pending.ticket is None, pending.record.lone))]
            for pending in [other for other in self._submitted.values() if other is not wanted[0]]:
                self._withdraw(pending)
        for pending in self._with_room(wanted):
            if pending.ticket is None:
                # A new id each time, so that late events of a withdrawn run are not taken for this one's.
                ticket = f"{pending.request.id}/{next(self._tickets)}"
                try:
                    self._send(Submit(replace(pending.request, id=ticket, generated=list(pending.generated))))
                except OverflowError:  # MessagePack's integers have 64 bits
                    self.fail(pending, ApiError(400, "A number in the request is too large"))
                    return  # `fail` has dispatched the rest
                pending.ticket, self._submitted[ticket] = ticket, pending

    def _with_room(self, wanted: list[PendingRequest]) -> list[PendingRequest]:
        """Without those whose images must wait here, since a queue in the worker would take its memory."""
        held = sum(pending.file_bytes for pending in self._submitted.values())
        unsent = (pending for pending in wanted if pending.file_bytes and pending.ticket is None)
        waiting = sorted(unsent, key=lambda pending: -pending.request.priority)
        while waiting and (not held or held + waiting[0].file_bytes <= self._file_bytes):
            held += waiting.pop(0).file_bytes
        return [pending for pending in wanted if pending not in waiting]

    def _withdraw(self, pending: PendingRequest) -> None:
        if pending.ticket is not None and self._send is not None:
            del self._submitted[pending.ticket]
            self._send(Cancel(pending.ticket))
        pending.ticket = None


def _error(event: Failed) -> ApiError:
    if event.cause == "internal":
        return ApiError(500, event.message, code="engine_error")
    return ApiError(400, event.message, code="context_length_exceeded" if event.cause == "context" else None)
