"""The chat page's route for Markdown.

Parsing runs in a process of its own: on hostile text, a parser's or a lexer's regular expression can hold the
interpreter's lock for minutes, so a thread would stall every answer.
"""

import asyncio
import json
import sys
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from paceline.server.api.transport import JsonRoute
from paceline.server.errors import ApiError

router = APIRouter(route_class=JsonRoute, include_in_schema=False)
MOST_CHARS = 2**19
_PATIENCE_S = 30  # the process keeps to a much smaller budget by itself
_IDLE_S = 120
_COMMAND = (sys.executable, "-P", "-m", "paceline.server.admin.markdown_tree")


class Text(BaseModel):
    text: str = Field(max_length=MOST_CHARS)


class Parser:
    """Its process starts on demand, and ends when its input does, so also when the server is killed."""

    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None

    async def tree(self, text: str) -> bytes:
        async with self._turn:
            if self._idle:
                self._idle.cancel()
            answer = b""
            try:
                with suppress(OSError, ValueError):  # a timeout is an OSError
                    answer = await asyncio.wait_for(self._ask(text), _PATIENCE_S)
            finally:
                if not answer.endswith(b"\n"):  # or the next caller would get this one's answer
                    self._end()
            if self._process is None:
                raise ApiError(503, "The text could not be formatted. Try again", code="markdown_failed")
            self._idle = asyncio.get_running_loop().call_later(_IDLE_S, self._end)
            return answer

    async def _ask(self, text: str) -> bytes:
        if self._process is None or self._process.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._process = await asyncio.create_subprocess_exec(
                *_COMMAND, stdin=pipe, stdout=pipe, limit=2**27, start_new_session=True
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(text).encode() + b"\n")
        return await self._process.stdout.readline()

    def _end(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
        self._process = None

    async def close(self) -> None:
        process = self._process
        self._end()
        if process:
            await process.wait()


@router.post("/admin/api/markdown")
async def parse_markdown(http: Request, body: Text) -> Response:
    return Response(await http.app.state.markdown.tree(body.text), media_type="application/json")
