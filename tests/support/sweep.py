"""Tries every feature on one architecture's tiny checkpoint, through the real decode loop."""

import json

import mlx.core as mx
import numpy as np
from msgspec.structs import replace

from paceline.engines.backends.stock import StockBackend
from paceline.engines.messages import Sampling
from paceline.engines.models.base import Feed, LoadError
from paceline.engines.models.loading import load_target
from tests.engines.harness import Rig, coach, prompt, request
from tests.support import architectures
from tests.support.checkpoints import write_dflash
from tests.support.split import split_rig

TOKENS = prompt(40)


def served_logits(target, tokens=TOKENS):
    """In passes of several sizes, beside a neighbour, through a rollback and a restore."""
    tokens, state, neighbour = mx.array(tokens), target.new_state(), target.new_state()
    first = target.forward([Feed(state, tokens[:25], 0, 25)]).logits
    draft = mx.concatenate([tokens[25:28], tokens[:3]])
    second = target.forward([Feed(neighbour, tokens[:5], 0, 0), Feed(state, draft, 25, 6, True)]).logits
    state.trim(28)
    restored = target.new_state()
    restored.restore(28, [state.read(0, 11), state.read(11, 28)], state.snapshot())
    restored.restore_window(0, [state.read_window(0, 28)])
    rest = [target.forward([Feed(restored, tokens[a:b], a, b - a)]).logits for a, b in ((28, 29), (29, 40))]
    return np.concatenate([first, second[:3], *rest])


def errors(logits, expected):
    """Of each row's worst logit, relative to the spread of all."""
    logits, expected = (
        np.where(np.isneginf(expected) & np.isneginf(logits), 0, x) for x in (logits, expected)
    )
    return abs(logits - expected).max(axis=1) / expected.std()


def _drafter(ends, scratch):
    sizes = {
        "hidden_size": ends.hidden_size,
        "vocab_size": ends.vocab_size,
        "num_hidden_layers": ends.layer_count,
    }
    (scratch / "config.json").write_text(json.dumps(sizes | {"max_position_embeddings": 4096}))
    return write_dflash(scratch / "dflash", scratch)


def _requests(size):
    settings = {"top_logprobs": 1, "sampling": Sampling(seed=1, temperature=0.7)}
    return [
        request(prompt(size, 1), 12, **settings),
        request(prompt(30, 2), 12, top_logprobs=1),
        request(prompt(20, 3), 12, grammar='start: "one two three four five six seven" /[a-z]+/', **settings),
        # The bias makes it repeat itself, which lookup then drafts.
        request([7] * 9, 12, top_logprobs=1, sampling=Sampling(logit_bias={7: 100.0})),
    ]


def try_features(folder, scratch, size=150):
    """Whether each feature works; and whether, besides the tokens, every logprob was the same."""
    asked, plain = _requests(size), Rig(folder, draft_tokens=0)
    expected, target, exact = [plain.run(one) for one in asked], plain.engine.target, []

    def same(answers, skipped=0):
        pairs = list(zip(answers, expected, strict=False))
        exact.extend(ours.logprobs == theirs.logprobs[skipped:] for ours, theirs in pairs)
        return all(ours.tokens == theirs.tokens[skipped:] for ours, theirs in pairs)

    def together(rig):
        answers = [rig.submit(one) for one in asked]
        rig.finish()
        return answers

    works = {"batching": same(together(plain)) and (target.packed or target.lockstep)}
    works["resuming"] = same([plain.run(replace(asked[0], generated=expected[0].tokens[:5]))], 5)

    rig = Rig(folder, off=(), draft_tokens=3, disk_cache_dir=str(scratch / "cache"))
    cold, warm = together(rig), together(rig)
    works["lookup drafts"] = same(cold) and cold[3].accepted("lookup") > 0
    works["grammar drafts"] = same(cold) and cold[2].accepted("grammar") > 0
    works["the prefix cache"] = same(warm) and warm[0].cached == size - 1
    rig.engine.cache.disk.wait()
    again = Rig(folder, off=(), disk_cache_dir=str(scratch / "cache")).run(asked[0])
    works["the disk cache"] = same([again]) and again.cached == size - 1

    works["DFlash"] = target.ends is not None
    if works["DFlash"]:
        rig = Rig(folder, _drafter(target.ends, scratch), draft_tokens=3)
        drafter = coach(rig)
        for one, answer in zip(asked, expected, strict=True):
            drafter.teach(one, answer)
        answers = together(rig)
        works["DFlash"] = same(answers) and answers[0].accepted("dflash") > 0

    rig, whole = Rig(folder, kv_bits=8), target.state_size
    small, answer = rig.engine.target.state_size, rig.run(asked[1])
    shrinks = small.token + small.window_token < max(whole.token + whole.window_token, 1)  # or has no keys
    works["kv_bits"] = shrinks and abs(answer.logprobs[0].logprob - expected[1].logprobs[0].logprob) < 0.5
    return works, all(exact)


def split_error(folder, whole):
    """Of three machines against one, on stock MLX. Each machine's copy has only what it would download."""
    rig = split_rig(folder, free=(1, 1, 1), off=("cpu-kernels", "lookup"), holes=True)
    return float(errors(served_logits(rig.engine.target), whole).max())


def sweep(name, scratch):
    """The worst error of the served logits on stock MLX, the features that it lacks, and its fallbacks."""
    folder, fallbacks = architectures.write(name, scratch / name), []
    target = load_target(folder, StockBackend(), warn=fallbacks.append)
    error = errors(whole := served_logits(target), architectures.reference_logits(folder, TOKENS)).max()
    works, _ = try_features(folder, scratch)
    try:
        assert split_error(folder, whole) < 2e-3, "it answers otherwise when split"
    except LoadError:
        works["splitting"] = False
    return float(error), [feature for feature, fine in works.items() if not fine], fallbacks
