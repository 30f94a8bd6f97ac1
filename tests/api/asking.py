"""Asks as a client would, and joins a stream as a client would."""

import base64
import io
import json
from types import SimpleNamespace

from PIL import Image

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TEXT = {"type": "string"}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def picture(colour, size=(64, 64)):
    """A content part. `colour` may also be an image."""
    file = io.BytesIO()
    (colour if isinstance(colour, Image.Image) else Image.new("RGB", size, colour)).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def about(image, question):
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


def post(server, path=CHAT, **body):
    return server.http.post(path, json={"messages": HELLO, **body} if path == CHAT else body)


def chunks(server, path=CHAT, **body):
    response = post(server, path, stream=True, **body)
    assert response.status_code == 200, response.text
    *lines, last = filter(None, response.text.split("\n"))
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def _summary(text, reasoning, functions, reason, usage):
    calls = [
        (f["name"], f["arguments"] if reason == "length" else json.loads(f["arguments"])) for f in functions
    ]
    tokens = usage["completion_tokens"]
    return SimpleNamespace(text=text, reasoning=reasoning, calls=calls, reason=reason, tokens=tokens)


def whole(server, **body):
    response = post(server, **body)
    assert response.status_code == 200, response.text
    (choice,), usage = response.json()["choices"], response.json()["usage"]
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    text, reasoning = message["content"] or "", message.get("reasoning_content", "")
    return _summary(text, reasoning, functions, choice["finish_reason"], usage)


def streamed(server, **body):
    *parts, last = chunks(server, stream_options={"include_usage": True}, **body)
    deltas = [part["choices"][0]["delta"] for part in parts]
    functions = []
    for (call,) in (delta["tool_calls"] for delta in deltas if "tool_calls" in delta):  # one call a chunk
        if "id" in call:
            functions.append(dict(call["function"]))
        else:
            functions[-1]["arguments"] += call["function"]["arguments"]
        assert call["index"] == len(functions) - 1
    text, reasoning = ("".join(d.get(key, "") for d in deltas) for key in ("content", "reasoning_content"))
    return _summary(text, reasoning, functions, parts[-1]["choices"][0]["finish_reason"], last["usage"])


def ask(server, **body):
    """The reply, which must be the same streamed and whole."""
    reply = whole(server, **body)
    assert streamed(server, **body) == reply
    return reply


def refusal(server, status=400, path=CHAT, **body):
    """The error, which must be the same streamed and whole."""
    plain, stream = (post(server, path, stream=stream, **body) for stream in (False, True))
    assert (plain.status_code, stream.status_code) == (status, status), plain.text
    assert plain.json() == stream.json()
    assert set(plain.json()["error"]) == {"message", "type", "param", "code"}
    return SimpleNamespace(**plain.json()["error"])
