"""How much of a prompt goes into a pass."""

import time

from paceline.config.footprint import chunk_tokens, scored_tokens
from paceline.engines.loop.model import LoadedModel
from paceline.engines.loop.sequence import Sequence
from paceline.engines.loop.verifier import Trial

# Seconds for a chunk. No request is admitted during one, and a longer one uses the device better.
_ALONE_S, _BRIEF_S = 1.0, 0.25
_EXPERTS_S = 4.0  # alone on a GPU, where 2,048 rows of a model with experts run a fifth faster than 500
_SMALLEST, _DETERMINISTIC = 16, 512
_IMAGE_S = 120.0
_USUAL_WIDTH = 1024  # for a model whose hidden size is unknown
_YIELD_S = 2.0  # that a prompt waits for an answer of higher priority, between its chunks

# A round mostly waits for memory, so the first rows of a prompt beside it are nearly free.
_SLOWDOWN = 2.25  # of the answers' rounds, at most...
_LEAST_SHARE = 0.4  # ...unless that would leave the prompt less than this of its own speed
_ROUND_EVERY = 48  # shared passes; then one is a round alone, so that its time stays known


class Chunks:
    def __init__(self, engine: LoadedModel) -> None:
        self._engine = engine
        width = engine.target.ends.hidden_size if engine.target.ends else 0
        self._most = max(chunk_tokens(width) >> engine.spec.caution, _SMALLEST)
        # A GPU reads each expert once for many rows, but once a row for fewer than these.
        self._least = (
            min(engine.target.sorted_rows >> engine.spec.caution, self._most)
            if engine.target.backend.gpu
            else 0
        )
        self._most_scored = scored_tokens(width or _USUAL_WIDTH, engine.target.vocab_size)
        self._began = 0.0
        self._last_size = 0
        self._timed_at = 0  # the context at which the engine's `token_s` was measured
        self._round_s = 0.0  # of the answers alone
        self._shared = _ROUND_EVERY  # passes since that was measured
        self._waited_s = 0.0  # in rounds alone, since the last chunk
        self._owed_s = 0.0  # of rounds alone, to make up for a chunk that could not be smaller
        self._beside = 8.0  # rows of a long prompt beside them

    @staticmethod
    def _lead(prompt: Sequence, answers: list[Sequence]) -> int:
        return prompt.request.priority - max(answer.request.priority for answer in answers)

    def is_due(self, prompt: Sequence, answers: list[Sequence]) -> bool:
        if not answers or (lead := self._lead(prompt, answers)) > 0:
            return True
        if prompt.started and self._waited_s < (_YIELD_S if lead < 0 else self._owed_s):
            return False
        return (lead < 0 and prompt.started) or self._shared < _ROUND_EVERY

    def _token_s(self, context: int) -> float:
        """A row's time in a full chunk. Attention makes it grow with the tokens before it."""
        share = self._engine.target.attention_share
        return self._engine.token_s * (1 + share * context) / (1 + share * self._timed_at)

    def size(self, prompt: Sequence, answers: list[Sequence], ahead: int = 0) -> int:
        """`ahead` is the tokens in chunks that come before this one, and have yet to be read."""
        assert prompt.state is not None
        done = prompt.state.length + ahead
        seconds = _BRIEF_S if answers else _EXPERTS_S if self._least > _SMALLEST else _ALONE_S
        size = int(seconds / self._token_s(done)) >> self._engine.spec.caution
        size = max(size // _SMALLEST * _SMALLEST, _SMALLEST, self._least)
        if ahead and self._last_size / 2 < size < 2 * self._last_size:
            size = self._last_size  # a machine would wait for a neighbour whose chunk is longer
        self._last_size = size
        whole = size + _SMALLEST  # so many go in one pass, to leave no small remainder
        if self._engine.spec.deterministic:
            size, whole = _DETERMINISTIC, _DETERMINISTIC + _SMALLEST
        elif answers and not self._lead(prompt, answers):
            size = max(round(self._beside), self._least)
            whole = whole if done == prompt.cached else size  # a short prompt is not spread out
        most = self._most_scored if prompt.scoring else self._most
        fits = len(prompt.tokens) - done <= min(whole, most)
        end = len(prompt.tokens) if fits else done + min(size, most)
        if self._engine.target.state_size.fixed:  # opaque layers are snapshotted between passes
            end = min([end, *(mark for mark in prompt.marks if mark > done)])
        end = prompt.prompt.before_second_image(done, min(end, len(prompt.tokens)))
        return prompt.prompt.chunk_end(done, end) - done

    def allowance(self, prompt: Sequence, size: int) -> float:
        assert prompt.state is not None
        done = prompt.state.length
        machines = 1 + (pipeline.depth if (pipeline := self._engine.target.pipeline) else 0)
        images = prompt.prompt.unseen_images(done, done + size)
        return self._engine.allowance(machines * (size + _SMALLEST)) + _IMAGE_S * images

    def trial(self, prompt: Sequence, size: int, ahead: int = 0) -> Trial:
        """The last chunk also gives the next token."""
        assert prompt.state is not None
        done, end = prompt.state.length + ahead, prompt.state.length + ahead + size
        scored = prompt.tokens[prompt.unscored + 1 : end + 1] if prompt.scoring else []
        wanted = len(scored) + (end == len(prompt.tokens))
        feed = prompt.prompt.feed(prompt.state.target, prompt.tokens[done:end], wanted, ahead)
        return Trial(prompt, is_chunk=True, fed=feed, scored=scored)

    def following(self, prompt: Sequence, ahead: int) -> Trial | None:
        """The next chunk, if it may begin on one machine while those before it are on others."""
        assert prompt.state is not None
        done = prompt.state.length + ahead
        waits = done in prompt.marks and self._engine.target.state_size.fixed  # for its snapshot
        if waits or prompt.scoring or done == len(prompt.tokens):
            return None
        size = self.size(prompt, [], ahead)
        return None if prompt.prompt.unseen_images(done, done + size) else self.trial(prompt, size, ahead)

    def begin(self) -> None:
        self._began = time.perf_counter()

    def end(self, chunk: Trial | None, *, beside: bool) -> None:
        """Learns from the time of a pass, which held a chunk, a round, or one beside the other."""
        engine, seconds = self._engine, max(time.perf_counter() - self._began, 1e-6)
        if chunk is None:
            self._round_s += (
                (0.5 if self._shared else 0.2) * (seconds - self._round_s) if self._round_s else seconds
            )
            self._shared, self._waited_s = 0, self._waited_s + seconds
            return
        assert chunk.fed is not None
        size, self._waited_s = chunk.fed.tokens.size, 0.0
        excess = (seconds - _SLOWDOWN * self._round_s) / (_SLOWDOWN - 1)
        self._owed_s = excess if beside and size >= self._least > round(self._beside) else 0.0
        if not beside:
            engine.policy.worked(seconds)
        if chunk.fed.embeddings is not None:
            return
        context = chunk.fed.state.length - size // 2
        # A short remainder says little of a full chunk, unless it was faster all the same.
        if (seconds > _BRIEF_S and not beside) or seconds / size < self._token_s(context):
            engine.token_s, self._timed_at = seconds / size, context
        if beside:
            self._shared += 1
        if beside and size == max(round(self._beside), self._least):
            starved = _LEAST_SHARE * seconds / (size * self._token_s(context))
            room = max(_SLOWDOWN * self._round_s / seconds, min(starved, _BRIEF_S / seconds))
            self._beside = min(max(self._beside * min(max(room, 0.7), 2) ** 0.5, 2), self._most)
