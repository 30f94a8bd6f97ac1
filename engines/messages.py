"""The only things that cross the process boundary. This module imports no MLX.

A worker is started as `python -m paceline.engines.worker FD`, where FD is its end of a socket pair.
Its first command is `Load`; it answers with `Progress` until `Ready` or `LoadFailed`. It exits when
the socket closes. Each request then gets `Started`, any number of `Tokens`, and `Finished`, or a
`Failed` at any point; a cancelled request gets nothing more.

With `Learn` as its first command, the process takes one lesson instead. It sends `Progress`, and `LoadFailed`
if that fails, and then exits. With `Follow`, it runs some layers of a split model: see `split.orders`.

On the wire a frame is a 4-byte big-endian length and a MessagePack body: one `Command` towards the
worker, a list of `Event` from it.
"""

import re
import struct
from typing import Literal

import msgspec
from msgspec import Struct

from paceline.config.packing import KvBits

FRAME_HEADER = struct.Struct(">I")
HERE = "this machine"  # in place of a node's address
OPENING_RING = "opening the ring"  # a stage
Spans = tuple[tuple[int, int], ...]  # of a prompt's tokens: each from its first, to the one after its last


class DrafterSpec(Struct, frozen=True, kw_only=True):
    name: str  # as the user gave it, for messages
    path: str  # a folder or a .gguf file
    kind: str | None = None  # what the user says it is; the checkpoint must agree


class AdapterSpec(Struct, frozen=True, kw_only=True):
    name: str
    path: str  # a folder


class LearningSpec(Struct, frozen=True, kw_only=True):
    folder: str  # of the model's name
    kept_bytes: int  # on disk, of answers
    memory_bytes: int  # that the plan has set aside
    suspended: bool = False  # a drafter is quarantined


class NodeSpec(Struct, frozen=True, kw_only=True):
    address: str
    number: int  # among all that the settings name, from 1
    free_bytes: int


class SplitSpec(Struct, frozen=True, kw_only=True):
    """The machines that share a model, and the plan's figures for all of it."""

    nodes: tuple[NodeSpec, ...]
    free_bytes: int  # on this machine
    owner: str  # this and the next two as in `split.orders`
    names: tuple[str, ...]
    hub_id: str | None
    weight_bytes: int
    fixed_bytes: int  # all but the caches, on one machine
    node_bytes: int  # that a node's worker takes without any layer
    least_request_bytes: int
    least_prefix_cache_bytes: int
    drafters_share: float  # of the caches
    silence_s: float  # after which a machine is lost


class EngineSpec(Struct, frozen=True, kw_only=True):
    """Everything that a worker needs to serve one model."""

    model_id: str
    path: str
    mmproj: str | None = None  # the file with a GGUF model's vision tower, which may be `path` itself
    max_context: int
    max_parallel: int = 8
    embeds: bool = False  # an embedding model or a cross-encoder: it takes `Request.inputs`
    quantize: Literal[4, 8] | None = None
    kv_bits: KvBits = None
    image_area: int | None = None  # pixels that a larger image is shrunk to
    adapters: tuple[AdapterSpec, ...] = ()
    drafters: tuple[DrafterSpec, ...] = ()  # one inside the model is found without being named
    draft_tokens: int | None = None  # a fixed width; None leaves it to the governor
    draft_max_tokens: int | None = None
    draft_min_probability: float = 0.0
    draft_quantize: Literal[4, 8] | None = None
    draft_causal: bool | None = None  # overrides a DFlash checkpoint's mask inside the block
    sparse_prefill: bool = False  # the model's settings ask for it; a request may too
    disabled: frozenset[str] = frozenset()  # each a `Feature` or a kind of drafter
    deterministic: bool = False
    wired_memory: bool | None = None  # None is on wherever it applies
    caution: int = 0  # how often the GPU has run out of memory or time; each halves a prompt's chunks
    memory_bytes: int | None = None  # the worker's whole share
    threads: int | None = None  # for the CPU kernels; None is every core that the process may use
    request_bytes: int = 2**32  # for the state of all running requests
    prefix_cache_bytes: int = 2**30
    disk_cache_dir: str | None = None  # shared by all models
    disk_cache_bytes: int = 2**33
    tuning_dir: str | None = None  # for what is learnt about this machine; shared by all models
    learning: LearningSpec | None = None
    split: SplitSpec | None = None


class Sampling(Struct, frozen=True, kw_only=True):
    """Applied in order: penalties, bias, grammar, temperature, top_k, top_p, min_p."""

    seed: int = 0  # any 64-bit integer, signed or not
    temperature: float = 0.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # this and the next count the answer's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt's too
    repeat_last_n: int = -1  # unless -1, all three count only so many last tokens, of prompt and answer alike
    logit_bias: dict[int, float] = {}


class Thinking(Struct, frozen=True, kw_only=True):
    """Where an answer's thinking begins and ends. A grammar starts only after it."""

    opened: bool  # the prompt ends inside the thinking; otherwise the answer may open it with `start`
    start: tuple[int, ...] | str  # text where ordinary tokens spell it, in any of several ways
    end: int | str  # a token is the first of those that end it
    budget: int | None = None  # most tokens of thinking
    closing: tuple[int, ...] = ()  # forced when the budget is spent; ends with all of `end`


class Sparse(Struct, frozen=True, kw_only=True):
    """Asks that the target read only the chunks of the prompt that a small model finds to matter."""

    keep: float  # the share of those that may be skipped
    threshold: int  # tokens that must be left to compute
    whole: Spans = ()  # never skipped
    required: bool = False  # the request itself asks, so a worker with no small model refuses it
    kept: Spans | None = None  # once they are chosen; a resume is given those of `Started`
    choosing_s: float = 0.0


class Request(Struct, frozen=True, kw_only=True):
    id: str
    prompt: list[int]  # holds `Ready.image_token` once for each image
    max_tokens: int  # of the whole answer, `generated` included; the worker clamps it to the context
    generated: list[int] = []  # on a resume, the answer so far
    adapter: str | None = None  # one of the spec's, by name
    sampling: Sampling = Sampling()
    stop_tokens: tuple[int, ...] = ()  # empty for `ignore_eos`
    images: list[bytes] = []  # encoded files
    grammar: str | None = None  # in any form that llguidance's LLMatcher takes
    thinking: Thinking | None = None
    top_logprobs: int | None = None  # None is no logprobs; 0 is the chosen token's alone
    score_prompt: bool = False  # `Prefilled` gives logprobs for the prompt's tokens after the first
    progress: bool = False  # send `Prefilled` after each chunk
    marks: tuple[int, ...] = ()  # prompt lengths worth a snapshot in the prefix cache
    sparse: Sparse | None = None
    priority: int = 0  # higher goes first
    has_tools: bool = False  # the governor learns acceptance for each kind of request
    reuse: bool = True  # False: neither read nor feed the prefix cache and the store of earlier outputs
    inputs: list[list[int]] = []  # for an embedding model or a cross-encoder, in place of `prompt`: one batch
    token_types: list[list[int]] = []  # of `inputs`, for a cross-encoder, whose vectors are one logit each
    dimensions: int | None = None  # of each vector, if fewer than the model's


class Load(Struct, tag=True):
    spec: EngineSpec


class Course(Struct, frozen=True, kw_only=True):
    """What a model's lessons train."""

    folder: str  # its parent holds the answers
    kind: str
    start: str | None  # the drafter that it began with, or the model that holds that
    taps: tuple[int, ...]
    context: int  # tokens that are kept before an answer
    trains: bool = True  # if not, there is memory only to serve what has been learnt


class Learn(Struct, tag=True):
    spec: EngineSpec
    course: Course
    most_s: float | None = None  # of training, for a model that will be unloaded


class Follow(Struct, tag=True):
    spec: EngineSpec
    join: bytes  # the server's `Join`
    host: str  # this and the next are the addresses of the node and the server, as the node sees them
    server: str


class Relayed(Struct, tag=True):
    """Between rank 0 and a node's worker, either way."""

    body: bytes


class Review(Struct, tag=True):
    """A lesson has ended. The worker answers with `Learning`, once it is idle."""


class Submit(Struct, tag=True):
    request: Request


class Cancel(Struct, tag=True):
    id: str


class Progress(Struct, tag=True):
    """Sent by the working thread itself, for each stage of loading and each step of the loop."""

    stage: str
    active: tuple[str, ...] = ()  # the requests that the worker now works on
    allow_s: float = 0.0  # what follows cannot report, and may take this much longer than usual

    @property
    def layers(self) -> tuple[int, int] | None:
        """While they are being read: the number of the current one, and how many there are."""
        found = re.fullmatch(r"loading layer (\d+) of (\d+)", self.stage)
        return (int(found[1]), int(found[2])) if found else None


def loading_layer(number: int, count: int) -> str:
    return f"loading layer {number} of {count}"


class Ready(Struct, tag=True, kw_only=True):
    engine: str  # "plain", "embedding", "reranker", or the kinds of drafter joined by "+"
    drafters: tuple[str, ...]  # kinds in use, "lookup" included
    backend: str  # such as "cpu-avx512", "metal" or "stock-cpu"
    fallbacks: tuple[str, ...]  # what runs otherwise than asked, each with its reason
    vocab_size: int
    image_token: int | None  # None for a model that takes no images
    weight_bytes: int
    remarks: tuple[str, ...] = ()  # for the log, such as what a GGUF file's weights take in memory


class LoadFailed(Struct, tag=True):
    """The checkpoint or the settings are at fault, so a restart would not help."""

    message: str


class Notice(Struct, tag=True):
    """A warning for the log and the model's status."""

    message: str


class Started(Struct, tag=True, kw_only=True):
    id: str
    prompt_tokens: int  # with images expanded
    cached_tokens: int
    kept: Spans | None = None  # under sparse prefill, the only tokens of the prompt that are read...
    choosing_s: float = 0.0  # ...and the time that it took to choose them

    @property
    def skipped_tokens(self) -> int:
        return self.prompt_tokens - sum(end - start for start, end in self.kept) if self.kept else 0


class Logprob(Struct, array_like=True):
    """Of the model's own distribution, before penalties and temperature."""

    logprob: float
    top: list[tuple[int, float]]


class Prefilled(Struct, tag=True, kw_only=True):
    """A chunk of the prompt has been read. Only a request that asks for its progress or scores gets these."""

    id: str
    done: int  # tokens of the prompt so far
    logprobs: list[Logprob] | None = None  # of the tokens that this chunk's rows predict


class Tokens(Struct, tag=True, kw_only=True):
    """One round's result for one request. A stop token is included, as the last."""

    id: str
    tokens: list[int]
    logprobs: list[Logprob] | None = None
    drafter: str | None = None
    drafted: int = 0
    accepted: int = 0  # the first so many of `tokens` came from the draft


class Finished(Struct, tag=True):
    id: str
    reason: Literal["stop", "length"]
    vectors: list[bytes] = []  # little-endian float32, for each of `Request.inputs`


class Failed(Struct, tag=True):
    """This request failed; the worker goes on."""

    id: str
    cause: Literal["invalid", "context", "internal"]
    message: str


class DrafterReport(Struct, kw_only=True):
    rounds: int
    drafted: int
    accepted: int


class Report(Struct, tag=True, kw_only=True):
    """The worker's gauges: at most once a second while it works, and once when it falls idle."""

    running: int
    waiting: int
    memory_bytes: int
    prefix_cache_bytes: int
    drafters: dict[str, DrafterReport]  # since the worker started
    governor: str  # its latest choice and the reason, in words


class MachineReport(Struct, frozen=True, kw_only=True):
    address: str
    layers: tuple[int, int]  # the first, and the one after the last
    reserved_bytes: int
    backend: str | None = None
    weight_bytes: int | None = None
    resident_bytes: int | None = None
    round_trip_s: float | None = None
    behind: bool = False  # it has yet to finish a pass that was sent


class Machines(Struct, tag=True):
    """Of a split model, in the order of their layers. It comes every second, and shows no progress."""

    machines: list[MachineReport]


class Lost(Struct, tag=True):
    """The last words of a split model's worker."""

    address: str
    how: str  # follows the address in a sentence
    crashed: bool = False  # the node is there, but its worker is not
    output: str = ""  # that worker's last


class LessonResult(Struct, frozen=True, kw_only=True):
    time: str  # of its end
    seconds: int  # of training
    answers: int  # trained on
    held_out: int  # the latest answers that no lesson trains on; the next three are tokens per round on them
    candidate: float
    before: float  # of the drafter that was in service
    lookup: float
    adopted: bool


class Learning(Struct, tag=True, kw_only=True):
    """After `Ready`, after each answer that is kept, and after `Review`."""

    folder: str | None  # None if there is none
    keeps: bool  # it adds answers there
    course: Course | None  # None if it can train nothing
    answers: int
    tokens: int
    nbytes: int
    due: bool  # a lesson would have something to learn
    drafter: str | None  # the folder of the learnt drafter in service
    count: int  # of all lessons
    lessons: list[LessonResult]  # the latest


Command = Load | Learn | Follow | Relayed | Review | Submit | Cancel
RequestEvent = Started | Prefilled | Tokens | Finished | Failed
Event = Progress | Ready | LoadFailed | Notice | Report | Learning | Machines | Lost | Relayed | RequestEvent

_encoder = msgspec.msgpack.Encoder()
_commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
_events = msgspec.msgpack.Decoder(list[Event])


def frame(message: Command | list[Event]) -> bytes:
    body = _encoder.encode(message)
    return FRAME_HEADER.pack(len(body)) + body


def decode_command(body: bytes) -> Command:
    return _commands.decode(body)


def decode_events(body: bytes) -> list[Event]:
    return _events.decode(body)
