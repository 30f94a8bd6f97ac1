"""Dense, sliding-window and hybrid models on two and three ranks, drafted and batched, against one worker."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.pool.faults import ask, text_of
from tests.support import architectures
from tests.support.checkpoints import Tiny
from tests.support.nodes import serve_split
from tests.support.server import serve


def answer(server, number):
    """Each question comes twice, so that lookup drafts its answer and the prefix cache has its prompt."""
    text = f"Question {number % 6}. " + "Say it again. " * (1 + 90 * (number % 3))
    reply = ask(server, server.model, 60, number % 6, text, temperature=number % 2, logprobs=True)
    return (text_of(reply), reply["choices"][0]["logprobs"]), reply["timings"]


def compare(name, model, drafter):
    with serve("--model", model, "--draft-tokens", 0, "--disable", "prefix-cache") as whole:
        expected = [answer(whole, number)[0] for number in range(12)]
    for count in (1, 2):
        flags = ["--split", "always", "--draft-model", drafter, "--draft-tokens", 3]
        with serve_split(model, *flags, count=count) as server, ThreadPoolExecutor(4) as clients:
            answers, timings = zip(*clients.map(partial(answer, server), range(12)), strict=True)
            ranks = len(server.status()["machines"])
        accepted, drafted, cached = (
            sum(one[key] for one in timings) for key in ("draft_n_accepted", "draft_n", "cache_n")
        )
        assert list(answers) == expected and ranks == count + 1 and 0 < accepted < drafted and cached
        print(
            f"{name} on {ranks} ranks: the same texts and logprobs; {accepted} of {drafted} drafts accepted"
        )


def main():
    with tempfile.TemporaryDirectory() as folder:
        tiny = Tiny(Path(folder))
        sliding = architectures.write("gemma3_text", Path(folder, "sliding"), sliding_window=64)
        for name, model in {"dense": tiny.llama, "sliding": sliding, "hybrid": tiny.hybrid}.items():
            compare(name, model, tiny.dflash(model))


if __name__ == "__main__":
    main()
