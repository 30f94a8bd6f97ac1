"""A server's connection to a node. It is authenticated when it opens, and not encrypted."""

import hashlib
import hmac
import os
import secrets
import socket
import time
from functools import cache
from importlib.metadata import version
from pathlib import Path

import msgspec

import paceline
from paceline.config.settings import NODE_KEY, ConfigError
from paceline.engines.messages import FRAME_HEADER
from paceline.engines.split import orders
from paceline.engines.split.orders import FromNode, Hello, Offer, Ping, Proof, Pulse, Refused, ToNode

GREETING_BYTES = 4096  # the most in a frame, until the other side has proved itself
MOST_BYTES = 2**26
_LEAST_KEY = 16  # characters. Whoever poses as a node gets a digest to try guesses on


class Unreachable(Exception):
    """It may be back later. The message completes "the node ..."."""


class Unfit(Exception):
    """It answers, but cannot be used as it is. The message completes "the node ..."."""


def node_key() -> bytes:
    if len(key := os.environ.get(NODE_KEY, "").strip()) < _LEAST_KEY:
        raise ConfigError(
            f"{NODE_KEY} must hold a secret of at least {_LEAST_KEY} characters, the same on every machine."
            " `openssl rand -hex 16` makes one"
        )
    return os.fsencode(key)


def digest(key: bytes, side: str, first: bytes, second: bytes) -> bytes:
    return hmac.digest(key, orders.encode(["paceline node", side, first, second]), "sha256")


@cache
def versions() -> str:
    """With a digest of the engine's code, since two checkouts may have one version number."""
    code, root = hashlib.blake2b(digest_size=4), Path(__file__).parents[2]
    for file in (one for part in ("config", "engines") for one in sorted((root / part).rglob("[!.]*.py"))):
        code.update(file.read_bytes())
    libraries = ", ".join(f"{name} {version(name)}" for name in ("mlx", "mlx-lm", "mlx-vlm"))
    return f"paceline {paceline.__version__} (code {code.hexdigest()}), {libraries}"


def differing(version: str) -> str:
    return f"runs {version}, and this machine {versions()}. Install the same on both, and restart both"


def framed(message: ToNode | FromNode) -> bytes:
    return FRAME_HEADER.pack(len(body := orders.encode(message))) + body


class Link:
    """It blocks, for at most `timeout_s` at a time. Every method raises Unreachable."""

    def __init__(self, address: str, owner: str, timeout_s: float) -> None:
        """Raises Unfit too, and ConfigError without a key."""
        key = node_key()
        self.address, self._timeout_s, self._most = address, timeout_s, GREETING_BYTES
        host, _, port = address.rpartition(":")
        self._socket = socket.socket(socket.AF_INET)  # MLX's ring knows no other kind of address
        self._socket.settimeout(timeout_s)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = self._socket.makefile("rb")
        try:
            try:
                self._socket.connect((host, int(port)))
                self.own_host, self.host = self._socket.getsockname()[0], self._socket.getpeername()[0]
            except (OSError, UnicodeError) as error:
                raise Unreachable(
                    f"cannot be reached ({getattr(error, 'strerror', None) or error})"
                ) from None
            self.offer = self._greet(owner, key)
        except BaseException:
            self.close()
            raise

    def _greet(self, owner: str, key: bytes) -> Offer:
        nonce = secrets.token_bytes(32)
        if not isinstance(hello := self.receive(), Hello):
            raise Unfit("does not greet as `paceline node` does")
        self.send(Proof(nonce, digest(key, "server", hello.nonce, nonce), owner))
        offer = self.receive()
        if isinstance(offer, Refused):
            raise Unfit(f"has another {NODE_KEY}")
        if not isinstance(offer, Offer) or not hmac.compare_digest(
            offer.digest, digest(key, "node", hello.nonce, nonce)
        ):
            raise Unfit(f"does not prove that it has {NODE_KEY}")
        if offer.version != versions():
            raise Unfit(differing(offer.version))
        self._most = MOST_BYTES
        return offer

    def send(self, message: ToNode) -> None:
        try:
            self._socket.sendall(framed(message))
        except OSError as error:
            raise self._trouble(error) from None

    def _read(self, size: int) -> bytes:
        try:
            data = self._stream.read(size)
        except (OSError, ValueError) as error:
            raise self._trouble(error) from None
        if len(data) < size:
            raise Unreachable("closed the connection")
        return data

    def receive(self) -> FromNode:
        (size,) = FRAME_HEADER.unpack(self._read(FRAME_HEADER.size))
        try:
            if size <= self._most:
                return orders.from_node.decode(self._read(size))
        except msgspec.DecodeError:
            pass
        raise Unreachable("answers otherwise than this version of `paceline node` does")

    def _trouble(self, error: Exception) -> Unreachable:
        if isinstance(error, TimeoutError):
            return Unreachable(f"has not answered for {self._timeout_s:g} s")
        return Unreachable("closed the connection")

    def round_trip_s(self) -> float:
        """The best of a few. Only before `Join`."""
        times = []
        for _ in range(3):
            self.send(Ping(began := time.perf_counter()))
            while not (isinstance(answer := self.receive(), Pulse) and answer.sent == began):
                pass
            times.append(time.perf_counter() - began)
        return min(times)

    def close(self) -> None:
        self._stream.close()
        self._socket.close()
