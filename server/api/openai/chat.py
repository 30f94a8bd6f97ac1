"""/v1/chat/completions."""

from fastapi import APIRouter, Request, Response

from paceline.server.api.openai.chat_body import ChatBody
from paceline.server.api.openai.common import ChoiceEvent, Frame, Json
from paceline.server.api.transport import JsonRoute
from paceline.server.chat import Choice
from paceline.server.chat import events as ev

router = APIRouter(route_class=JsonRoute, tags=["OpenAI"])


class _Writer:
    def __init__(self, *, legacy: bool, scored: bool) -> None:
        self._legacy, self._scored = legacy, scored
        self._opened: set[int] = set()  # the choices whose role has been sent

    def whole(self, index: int, choice: Choice) -> Json:
        content = choice.text or (None if choice.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in choice.calls
        ]
        if calls:
            message |= {"function_call": calls[0]["function"]} if self._legacy else {"tool_calls": calls}
        logprobs = _logprobs(choice.scores) if self._scored else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._reason(choice.reason)}

    def chunk(self, index: int, event: ChoiceEvent) -> Json:
        delta: Json = {} if index in self._opened else {"role": "assistant", "content": ""}
        self._opened.add(index)
        match event:
            case ev.Reasoning():
                delta["reasoning_content"] = event.text
            case ev.Text():
                delta["content"] = event.text
            case ev.CallBegun():
                function = {"name": event.name, "arguments": ""}
                delta |= self._call(function, index=event.index, id=event.id, type="function")
            case ev.Arguments():
                delta |= self._call({"arguments": event.text}, index=event.index)
            case ev.Scored():
                return {"delta": delta, "logprobs": _logprobs(event.tokens)}
            case ev.Ended():
                return {"delta": delta, "finish_reason": self._reason(event.reason)}
        return {"delta": delta}

    def _call(self, function: Json, **fields: object) -> Json:
        return (
            {"function_call": function}
            if self._legacy
            else {"tool_calls": [{**fields, "function": function}]}
        )

    def _reason(self, reason: ev.FinishReason) -> str:
        return "function_call" if self._legacy and reason == "tool_calls" else reason


def _logprobs(scores: list[ev.TokenScore]) -> Json:
    def entry(score: ev.TokenScore) -> Json:
        return {"token": score.text, "logprob": score.logprob, "bytes": list(score.data)}

    content = [entry(score) | {"top_logprobs": [entry(top) for top in score.top]} for score in scores]
    return {"content": content, "refusal": None}


@router.post("/v1/chat/completions")
async def create_chat_completion(http: Request, body: ChatBody) -> Response:
    request = body.request()
    frame = Frame(http, request, "chatcmpl")
    writer = _Writer(legacy=body.legacy, scored=request.top_logprobs is not None)
    if body.stream:
        return await frame.stream("chat.completion.chunk", body.stream_options, writer.chunk)
    return await frame.whole("chat.completion", writer.whole)
