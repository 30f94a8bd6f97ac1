"""A conversation in the terminal. Answers go to standard output, and all else to standard error."""

import asyncio
import contextlib
import re
import sys
from typing import Any

import typer

from paceline.client.endpoint import Endpoint, Reply
from paceline.client.errors import EvalError

_HELP = """\
/clear          forget the conversation
/think on|off   switch thinking
/exit           or Ctrl-D. Ctrl-C stops an answer. End a line with \\ to go on in the next."""
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal


def _aside(text: str, *, newline: bool = True) -> None:
    typer.secho(_CONTROLS.sub("", text), dim=True, err=True, nl=newline)


class Conversation:
    def __init__(
        self,
        runner: asyncio.Runner,
        endpoint: Endpoint,
        system: str | None,
        fields: dict[str, Any],
        thinking: bool | None,
    ) -> None:
        """`fields` go in every request, unless they are None."""
        self._runner, self._endpoint, self._thinking = runner, endpoint, thinking
        self._fields = {key: value for key, value in fields.items() if value is not None}
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def say(self, text: str) -> None:
        """Prints the answer as it comes. What was shown of an interrupted one stays in the conversation."""
        asked = {"role": "user", "content": text.encode(errors="replace").decode()}
        body = self._fields | {"messages": [*self._system, *self._turns, asked]}
        if self._thinking is not None:
            body["chat_template_kwargs"] = {"enable_thinking": self._thinking}
        shown = Reply()

        def show(reply: Reply) -> None:
            if thought := reply.reasoning[len(shown.reasoning) :]:
                _aside(thought, newline=False)
            if piece := reply.text[len(shown.text) :]:
                if reply.reasoning and not shown.text:
                    _aside("\n")
                print(_CONTROLS.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)
            shown.reasoning, shown.text = reply.reasoning, reply.text

        try:
            reply = self._runner.run(self._endpoint.ask(body, show))
        finally:
            if shown.text:
                self._turns += [asked, {"role": "assistant", "content": shown.text}]
            if shown.output:
                print(file=sys.stdout if shown.text else sys.stderr, flush=True)
        _aside(_summary(reply))

    def run(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its history and editing keys)
        _aside(f"{self._endpoint.model} at {self._endpoint.url}. /help lists the commands.")
        while True:
            try:
                text = _read()
                if text in ("/exit", "/quit", "/bye"):
                    return
                if re.fullmatch(r"/([a-z]+( [a-z]+)?|\?)", text):  # a path, such as /etc/hosts, is a message
                    self._obey(text)
                elif text:
                    self.say(text)
            except EOFError:
                print(file=sys.stderr)
                return
            except KeyboardInterrupt:
                _aside("\n(Ctrl-D or /exit leaves)")
            except EvalError as error:
                typer.echo(f"Error: {error}", err=True)

    def _obey(self, command: str) -> None:
        if command == "/clear":
            self._turns.clear()
            _aside("Cleared.")
        elif command in ("/think on", "/think off"):
            self._thinking = command.endswith("on")
            _aside(f"Thinking is {command.split()[1]}.")
        else:
            _aside(_HELP)


def _read() -> str:
    lines = [input("> ")]
    while lines[-1].endswith("\\"):
        lines[-1] = lines[-1][:-1]
        lines.append(input("  "))
    return "\n".join(lines).strip()


def _summary(reply: Reply) -> str:
    timings, parts = reply.timings, [f"{reply.output_tokens} tokens"]
    if speed := timings.get("predicted_per_second"):
        parts.append(f"{speed:.0f} tokens/s")
    if timings.get("draft_n") and timings.get("rounds"):
        parts.append(f"{reply.output_tokens / timings['rounds']:.1f} a round")
    if resumes := timings.get("resumes"):
        parts.append(f"resumed after {resumes} crash{'es' * (resumes > 1)}")
    if timings.get("looped"):
        parts.append("stopped because it was repeating itself")
    elif reply.finish_reason == "length":
        parts.append("cut off by max_tokens or the context")
    return f"[{', '.join(parts)}]"
