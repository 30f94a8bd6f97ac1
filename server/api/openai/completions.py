"""/v1/completions: a prompt continued as it is, with no template, thinking or tools."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from paceline.server.api.openai.chat_body import ResponseFormat
from paceline.server.api.openai.common import ChoiceEvent, Frame, GenerationBody, Json
from paceline.server.api.transport import JsonRoute, chat_of
from paceline.server.chat import ChatRequest, Choice
from paceline.server.chat import events as ev
from paceline.server.errors import ApiError

router = APIRouter(route_class=JsonRoute, tags=["OpenAI"])


class CompletionBody(GenerationBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    suffix: str | None = None
    best_of: int | None = None
    response_format: ResponseFormat | None = None

    def request(self) -> ChatRequest:
        if self.suffix:
            raise ApiError(
                400, "suffix is not supported: write the model's own infill tokens.", param="suffix"
            )
        if self.best_of not in (None, 1, self.n):
            raise ApiError(400, "best_of is not supported: use n with logprobs.", param="best_of")
        if self.echo and self.logprobs is not None:
            raise ApiError(400, "echo with logprobs is not supported: prompts are not scored.", param="echo")
        prompts: list[str | list[int]] = [self.prompt] if isinstance(self.prompt, str) else []
        if not isinstance(self.prompt, str):
            prompts = [item for item in self.prompt if not isinstance(item, int)]
            prompts = prompts or [[item for item in self.prompt if isinstance(item, int)]]
        schema = self.response_format.answer_schema() if self.response_format else None
        return replace(super().request(), prompts=tuple(prompts), top_logprobs=self.logprobs, schema=schema)


class _Writer:
    def __init__(self, request: ChatRequest, echoes: list[str]) -> None:
        self._scored = request.top_logprobs is not None
        self._echoes = dict(enumerate(echo for echo in echoes for _ in range(request.n)))
        self._offsets: dict[int, int] = {}  # characters into each choice's text

    def whole(self, index: int, choice: Choice) -> Json:
        logprobs = self._logprobs(index, choice.scores) if self._scored else None
        text = self._echoes.pop(index, "") + choice.text
        return {"text": text, "logprobs": logprobs, "finish_reason": choice.reason}

    def chunks(self, index: int, event: ChoiceEvent) -> list[Json]:
        text = self._echoes.pop(index, "")
        match event:
            case ev.Text():
                return [{"text": text + event.text}]
            case ev.Scored():
                return [{"text": text, "logprobs": self._logprobs(index, event.tokens)}]
            case ev.Ended():
                return [{"text": text, "finish_reason": event.reason}]
        return [{"text": text}]

    def _logprobs(self, index: int, scores: list[ev.TokenScore]) -> Json:
        offsets = []
        for score in scores:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in score.data)
        return {
            "tokens": [score.text for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [{top.text: top.logprob for top in (*score.top, score)} for score in scores],
            "text_offset": offsets,
        }


@router.post("/v1/completions")
async def create_completion(http: Request, body: CompletionBody) -> Response:
    request = body.request()
    echoes = []
    if body.echo:
        await chat_of(http).prompt_tokens(request)  # refuses what could not be decoded or is over a limit
        vocabulary = (await chat_of(http).model(request.model)).vocabulary
        echoes = [
            prompt if isinstance(prompt, str) else vocabulary.decode(prompt) for prompt in request.prompts
        ]
    frame, writer = Frame(http, request, "cmpl"), _Writer(request, echoes)
    if body.stream:
        return await frame.stream("text_completion", body.stream_options, writer.chunks)
    return await frame.whole("text_completion", writer.whole)
