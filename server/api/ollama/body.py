"""The bodies of /api/chat and /api/generate, and their translation."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict, Field, StrictBool

from paceline.config.settings import Defaults
from paceline.server.api.ollama.common import LoadingBody
from paceline.server.api.openai.chat_body import ROLES, FunctionTool, ToolCall, as_text
from paceline.server.api.openai.common import LOOP_GUARD
from paceline.server.api.relay import SingleBody, invalid
from paceline.server.api.skipping import warn_skipped
from paceline.server.api.thinking import Effort, ThinkingFields
from paceline.server.api.transport import Body
from paceline.server.chat import Call, ChatRequest, Image, Message, Tool
from paceline.server.chat.request import Schema, layered
from paceline.server.pool import Served

_REFUSED = {
    "template": "is not supported: write the whole prompt, with raw.",
    "context": "is not supported: use /api/chat.",
}


class Options(SingleBody):
    model_config = ConfigDict(extra="allow")

    num_predict: int = Field(default=-1, ge=-2, description="Below 1 is no limit.")
    num_ctx: int | None = None

    def translate(self, served: Served) -> ChatRequest:
        for name in self.model_extra or ():
            warn_skipped("Ollama option", name, "Paceline has no such option for a request")
        if (self.num_ctx or 0) > served.max_context:
            reason = f"the context of {served.model_id} is {served.max_context} tokens (max_context)"
            warn_skipped("Ollama option", "num_ctx", reason)
        base = self.sampling()
        limit = Defaults(max_tokens=self.num_predict if self.num_predict > 0 else None)
        return replace(base, model=served.name, options=layered(limit, base.options))


class AnswerBody(ThinkingFields, LoadingBody):
    stream: bool = True
    options: Options = Field(default_factory=lambda: Options.model_validate({}))
    format: Literal["", "json"] | Schema = ""
    think: StrictBool | Effort | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    loop_guard: bool | None = Field(None, description=LOOP_GUARD)

    @property
    def empty(self) -> bool:
        """Such a request only loads the model, or unloads it."""
        raise NotImplementedError

    def translate(self, served: Served) -> ChatRequest:
        base = self.options.translate(served)
        schema = self.format if isinstance(self.format, dict) else {"type": "object"}
        return replace(
            base,
            schema=schema if self.format else None,
            options=layered(base.options, self.thinking_options(), Defaults(loop_guard=self.loop_guard)),
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            template_kwargs=self.template_kwargs(),
        )


def _parts(text: str, images: list[str]) -> tuple[str | Image, ...]:
    return (*(Image(data if data.startswith("data:") else f"data:;base64,{data}") for data in images), text)


class OllamaMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    thinking: str | None = None
    images: list[str] = Field(default_factory=list, description="In base64.")
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_name: str | None = None
    tool_call_id: str | None = None
    name: Any = Field(None, description="Where OpenAI's clients put a result's tool_name.")


class OllamaChatBody(AnswerBody):
    messages: list[OllamaMessage] = Field(default_factory=list)
    tools: list[FunctionTool] = Field(default_factory=list)

    @property
    def empty(self) -> bool:
        return not self.messages

    def translate(self, served: Served) -> ChatRequest:
        messages, functions = self._messages(), [tool.function for tool in self.tools]
        last = messages[-1]
        return replace(
            super().translate(served),
            messages=tuple(messages),
            continue_last=len(messages) > 1 and last.role == "assistant" and not last.calls,
            tools=tuple(Tool(f.name, f.description, f.parameters, f.strict) for f in functions),
        )

    def _messages(self) -> list[Message]:
        """Calls and results need not have ids. A result answers the first open call that it could."""
        messages: list[Message] = []
        unanswered: list[Call] = []
        for index, given in enumerate(self.messages):
            calls = tuple(
                Call(call.id or f"call_{index}_{rank}", call.function.name, as_text(call.function.arguments))
                for rank, call in enumerate(given.tool_calls)
            )
            call_id, name = given.tool_call_id, given.tool_name
            if given.role == "assistant":
                unanswered = list(calls)
            elif given.role == "tool":
                name = name or next((call.name for call in unanswered if call.name == given.name), None)
                fitting = (c for c in unanswered if call_id in (None, c.id) and name in (None, c.name))
                if answered := next(fitting, None):
                    unanswered.remove(answered)
                    call_id = answered.id
            parts = _parts(given.content, given.images)
            messages.append(Message(ROLES[given.role], parts, given.thinking, calls, call_id, name))
        return messages


class GenerateBody(AnswerBody):
    prompt: str = ""
    system: str = ""
    images: list[str] = Field(default_factory=list, description="In base64.")
    raw: bool = Field(False, description="The prompt is continued as it is, with no template.")
    suffix: str = Field("", description="The text after the answer, which fills in the middle.")
    template: str = ""
    context: list[Any] = Field(default_factory=list)

    @property
    def empty(self) -> bool:
        return not self.prompt and not self.images and not self.suffix

    def translate(self, served: Served) -> ChatRequest:
        for field, problem in _REFUSED.items():
            if getattr(self, field):
                raise invalid(field, problem)
        base = super().translate(served)
        if self.suffix and self.images:
            raise invalid("suffix", "cannot go with images.")
        if self.suffix:
            if self.system:  # editors send one with every request, and Ollama's infill templates leave it out
                warn_skipped("field", "system", "a prompt with a suffix has no place for it")
            return replace(base, prompts=(self.prompt,), suffix=self.suffix)
        if self.raw and (self.system or self.images):
            raise invalid("raw", "cannot go with system or images.")
        if self.raw:
            return replace(base, prompts=(self.prompt,))
        lead = [Message("system", (self.system,))] if self.system else []
        return replace(base, messages=(*lead, Message("user", _parts(self.prompt, self.images))))
