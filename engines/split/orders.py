"""All that passes between a server and a node, but for rows. None of it is code, or a path on the node.

A frame is as in `messages`. The node opens with `Hello`, and each side proves that it has the key. After
`Join` the node starts a worker, and relays between the two: lists of `Order` one way, a `Reply` the other.
The worker lives as long as the connection.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from paceline.config.footprint import StateSize
from paceline.config.packing import KvBits
from paceline.engines.messages import Event, Relayed

EntryName = Annotated[str, Meta(pattern=r"^[0-9a-f-]{1,80}\Z")]  # it becomes a file's name
Piece = tuple[int, int, int]  # a handle, and the tokens of it from one to another
Kind = Literal["full", "sliding", "snapshot"]


class Hello(Struct, tag=True):
    nonce: bytes


class Proof(Struct, tag=True):
    nonce: bytes
    digest: bytes
    owner: str  # a server's model. What an earlier worker of it holds counts as free


class Offer(Struct, tag=True, kw_only=True):
    digest: bytes
    version: str
    memory_bytes: int
    free_bytes: int


class Refused(Struct, tag=True):
    reason: str


class Join(Struct, tag=True, kw_only=True):
    names: tuple[str, ...]  # by which the node may know the model
    hub_id: str | None  # with its commit
    layout: str  # a digest of its config and its tensors' shapes
    samples: str | None  # one of the tensors of these layers. None if the server lacks them
    layers: tuple[int, int]
    last_cut: int  # where rank 0's begin
    memory_bytes: int
    silence_s: float
    quantize: Literal[4, 8] | None
    kv_bits: KvBits
    disabled: frozenset[str]
    deterministic: bool
    wired_memory: bool | None


class Ping(Struct, tag=True):
    sent: float


class Pulse(Struct, tag=True):
    resident_bytes: int  # of its worker
    sent: float | None = None  # of the `Ping` that it answers


class Said(Struct, tag=True):
    events: list[Event]


class Gone(Struct, tag=True):
    how: str  # completes "its worker ..."
    output: str  # its last


ToNode = Proof | Join | Ping | Relayed
FromNode = Hello | Offer | Refused | Pulse | Said | Gone


class Open(Struct, tag=True, kw_only=True):
    """Once every rank has its layers."""

    rank: int
    addresses: list[tuple[str, int]]  # of every rank in the ring
    devices: list[list[str | None]] | None  # for JACCL: each rank's RDMA device towards each other
    window: int  # of the whole model
    rope_axes: list[int] | None


class FeedOrder(Struct, array_like=True):
    """See `Feed`."""

    state: int
    tokens: list[int]
    position: int
    wanted: int
    tentative: bool
    grid: list[list[int]] | None
    mutual: Literal["all", "sliding"] | None
    positions: list[int] | None
    embedded: int  # the width of its embeddings, or 0
    additions: list[int]


class Run(Struct, tag=True):
    feeds: list[FeedOrder]
    taps: list[int]


class Cut(Struct, tag=True):
    """This and the next three are `ModelState`'s methods. A state begins when an order first names it."""

    state: int
    how: Literal["trim", "rewind", "drop_before"]
    at: int


class Copy(Struct, tag=True):
    """The arrays stay where they are, under a handle."""

    state: int
    kind: Kind
    handle: int
    start: int
    end: int


class Extend(Struct, tag=True):
    state: int
    sliding: bool
    pieces: list[Piece]


class Restore(Struct, tag=True):
    state: int
    window: bool
    at: int  # the length, or the window's start
    pieces: list[Piece]
    snapshot: int | None = None


class Forget(Struct, tag=True):
    number: int  # of a state or a handle


class UseDisk(Struct, tag=True):
    identity: str  # of rank 0's folder


class Write(Struct, tag=True):
    name: EntryName
    handle: int
    keys: list[int]


class Read(Struct, tag=True):
    """It is answered with `Found`."""

    name: EntryName
    handle: int
    keys: list[int]


class Touch(Struct, tag=True):
    names: list[EntryName]


Order = Open | Run | Cut | Copy | Extend | Restore | Forget | UseDisk | Write | Read | Touch


class Loaded(Struct, tag=True, kw_only=True):
    port: int  # of its place in the ring
    version: str  # the node's own is that of the code with which it was started
    backend: str
    dtype: str
    forms: str  # of all that it takes and gives
    state_size: StateSize
    packed: bool
    counts_positions: bool
    has_disk: bool
    conceded: tuple[str, ...]  # by its GPU's self-check
    fallbacks: list[str]
    weight_bytes: int


class Passed(Struct, tag=True):
    """It has computed the rows of a `Run`."""


class Found(Struct, tag=True):
    found: bool


Reply = Loaded | Passed | Found

encode = msgspec.msgpack.Encoder().encode
to_node: msgspec.msgpack.Decoder[ToNode] = msgspec.msgpack.Decoder(ToNode)
from_node: msgspec.msgpack.Decoder[FromNode] = msgspec.msgpack.Decoder(FromNode)
orders = msgspec.msgpack.Decoder(list[Order])
replies: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
