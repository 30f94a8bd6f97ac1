"""Keeps a model's chat requests for `paceline train`, where `record_requests` asks for it.

A recording is JSON Lines of OpenAI chat bodies, whatever dialect they came in. It holds no answer to them.
"""

import json
import logging
import os
import shutil
import threading
from pathlib import Path
from typing import Any

from paceline.client.prompt_rows import RECORDING_KEY, RECORDING_VERSION
from paceline.config.locations import file_name
from paceline.config.settings import Defaults
from paceline.server.chat.request import ChatRequest, Message, layered

log = logging.getLogger(__name__)

_UNRECORDED = {"system_prompt", "stop", "seed"}  # the first is a message; training has its own of the others
_UNRECORDED |= {"loop_guard", "sparse_prefill", "sparse_prefill_keep", "sparse_prefill_threshold"}
_writing = threading.Lock()
_failed: set[Path] = set()  # warned about once


def recording_path(home: Path, model_id: str) -> Path:
    return home / "recordings" / f"{file_name(model_id)}.jsonl"


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None and value not in ([], {})}


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    fields = {"role": message.role, "content": message.text, "reasoning_content": message.reasoning}
    return _present(fields | {"tool_calls": calls, "tool_call_id": message.call_id, "name": message.name})


def chat_body(request: ChatRequest, defaults: Defaults) -> dict[str, Any]:
    """With the defaults of the name that it asked for, such as `<id>:no-think`."""
    choice: object = None if request.tool_choice == "auto" else request.tool_choice
    if request.allowed_tools is not None and request.tool_choice != "none":
        named = [{"function": {"name": name}} for name in request.allowed_tools]
        choice = {"allowed_tools": {"mode": request.tool_choice, "tools": named}}
    answer = (
        None if request.schema is None else {"type": "json_schema", "json_schema": {"schema": request.schema}}
    )
    messages = list(request.messages)
    if defaults.system_prompt and messages[0].role != "system":
        messages.insert(0, Message("system", (defaults.system_prompt,)))
    fields = {
        RECORDING_KEY: RECORDING_VERSION,
        "messages": [_message(message) for message in messages],
        "tools": [{"type": "function", "function": vars(tool)} for tool in request.tools],
        "tool_choice": choice,
        "parallel_tool_calls": None if request.parallel_calls else False,
        "response_format": answer,
        "grammar": request.grammar,
        "continue_final_message": request.continue_last or None,
        "chat_template_kwargs": request.template_kwargs,
        "logit_bias": request.logit_bias,
    }
    options = {key: value for key, value in layered(request.options, defaults) if key not in _UNRECORDED}
    return _present(fields | options)


def record(path: Path, limit: int, request: ChatRequest, defaults: Defaults) -> None:
    """Blocks, so run it in a thread. A failure is logged, and never reaches the request."""
    if not request.messages or any(message.images for message in request.messages):
        return
    line = json.dumps(chat_body(request, defaults), separators=(",", ":")).encode() + b"\n"
    try:
        if len(line) > limit:
            raise OSError(f"it is larger than record_bytes={limit}")
        with _writing:
            _append(path, limit, line)
    except OSError as error:
        if path not in _failed:
            _failed.add(path)
            log.warning("A request was not recorded in %s: %s", path, error.strerror or error)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _append(path: Path, limit: int, line: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "a+b", buffering=0, opener=_private) as stream:
        size = end = stream.seek(0, os.SEEK_END)
        while size and os.pread(stream.fileno(), 1, size - 1) != b"\n":  # a crash left half a line
            start = max(0, size - 2**16)
            size = start + os.pread(stream.fileno(), size - start, start).rfind(b"\n") + 1
        if size < end:
            stream.truncate(size)
        if size + len(line) <= limit:
            if stream.write(line) < len(line):
                stream.truncate(size)
                raise OSError("the disk is full")
            return
    # The older half goes, so that the copying is rare.
    newer = path.with_suffix(".tmp")
    with path.open("rb") as old, open(newer, "wb", opener=_private) as new:
        old.seek(max(0, size - min(limit // 2, limit - len(line)) - 1))
        old.readline()
        shutil.copyfileobj(old, new)
        new.write(line)
    newer.replace(path)
