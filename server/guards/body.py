"""Limits on a request's body, checked as it arrives and before any parser sees it."""

from array import array
from itertools import accumulate

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from paceline.config.settings import Limits
from paceline.server.errors import ApiError
from paceline.server.guards.access import is_admin

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1 as signed bytes
_OTHER = bytes(set(range(256)) - set(b'[]{}",:'))
_PIECE_CHARS = 2**16
_ADMIN_BYTES = 2**16  # their bodies are a few settings, and are validated on the event loop
_CONVERSATIONS = ("/admin/api/chat", "/admin/api/markdown")  # these are read in a thread, like the API's


class Shape:
    """Holds JSON text that comes in pieces to the limits, without a Python step for each byte."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.deepest = self.nodes = self.values = 0
        self._depth = 0
        self._in_string = False
        self._escape = b""  # a backslash that ended the last piece

    def feed(self, piece: bytes) -> None:
        piece = (self._escape + piece).replace(b"\\\\", b"")
        self._escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.replace(b'\\"', b"").translate(_STEPS, _OTHER).split(b'"')
        marks = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        steps = array("b", marks.translate(None, b",:"))
        self.deepest = max(self.deepest, max(accumulate(steps, initial=self._depth)))
        self._depth += sum(steps)
        self.nodes += marks.count(1) + marks.count(b":")
        self.values += marks.count(b",")
        self._check()

    def feed_text(self, text: str) -> None:
        for start in range(0, len(text), _PIECE_CHARS):
            self.feed(text[start : start + _PIECE_CHARS].encode(errors="replace"))

    def _check(self) -> None:
        limits = self._limits
        if self.deepest > limits.nesting:
            problem = f"The request's JSON is nested more than {limits.nesting} levels deep (limits.nesting)"
            raise ApiError(400, problem, code="nesting_too_deep")
        for key, what in (("nodes", "arrays, objects and keys"), ("values", "values")):
            if getattr(self, key) > (limit := getattr(limits, key)):
                problem = f"The request's JSON has more than {limit} {what} (limits.{key})"
                raise ApiError(400, problem, code="limit_exceeded")


async def read_body(path: str, headers: Headers, receive: Receive, limits: Limits) -> bytes:
    def check_size(size: int) -> None:
        if size > limits.body_bytes:
            message = f"The request body is over the limit of {limits.body_bytes} bytes (limits.body_bytes)"
            raise ApiError(413, message, code="request_too_large")
        if size > _ADMIN_BYTES and is_admin(path) and path not in _CONVERSATIONS:
            message = f"The request body is over the admin routes' limit of {_ADMIN_BYTES} bytes"
            raise ApiError(413, message, code="request_too_large")

    check_size(int(headers.get("content-length", 0)))  # the HTTP parser has checked that it is a number
    pieces, size, shape, more = [], 0, Shape(limits), True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        piece, more = message.get("body", b""), message.get("more_body", False)
        size += len(piece)
        check_size(size)
        shape.feed(piece)
        pieces.append(piece)
    return b"".join(pieces)


def replay(body: bytes, receive: Receive) -> Receive:
    """Gives the body once more, then whatever follows it: the client's disconnect."""
    pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def again() -> Message:
        return pending.pop() if pending else await receive()

    return again
