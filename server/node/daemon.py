"""A node's connections: who may come in, and what memory is left for them."""

import asyncio
import hmac
import logging
import secrets
import signal
import socket
from contextlib import suppress

from paceline.config.settings import Settings
from paceline.config.values import format_bytes
from paceline.engines.split.link import GREETING_BYTES, digest, versions
from paceline.engines.split.orders import Hello, Join, Offer, Ping, Proof, Pulse, Refused
from paceline.server.node.session import Closed, Connection, Session
from paceline.server.pool.process import Spare

log = logging.getLogger(__name__)

_GREETING_S = 10.0


class Node:
    def __init__(self, settings: Settings, key: bytes, budget: int) -> None:
        self._settings, self._key, self._budget = settings, key, budget
        self._sessions: dict[str, Session] = {}  # by owner
        self._spare = Spare()

    def _free(self, owner: str) -> int:
        return self._budget - sum(
            one.join.memory_bytes for name, one in self._sessions.items() if name != owner
        )

    async def _greet(self, connection: Connection) -> str | None:
        """The owner, if it has the key. Nothing is told to anybody else."""
        connection.send(Hello(nonce := secrets.token_bytes(32)))
        proof = await connection.receive(_GREETING_S, GREETING_BYTES)
        if not isinstance(proof, Proof) or not hmac.compare_digest(
            proof.digest, digest(self._key, "server", nonce, proof.nonce)
        ):
            log.warning("Refused %s, which does not have this node's key", connection.peer)
            connection.send(Refused("wrong key"))
            return None
        own, free = digest(self._key, "node", nonce, proof.nonce), self._free(proof.owner)
        connection.send(Offer(digest=own, version=versions(), memory_bytes=self._budget, free_bytes=free))
        return proof.owner

    async def _host(self, connection: Connection, owner: str, join: Join) -> None:
        if not 0 <= join.memory_bytes <= (free := self._free(owner)):
            wanted = format_bytes(join.memory_bytes)
            connection.send(Refused(f"only {format_bytes(free)} of memory is free, of the {wanted} needed"))
            return
        earlier = self._sessions.get(owner)
        self._sessions[owner] = session = Session(connection, join, self._settings, self._spare)
        try:
            await session.run(earlier)
        finally:
            if self._sessions.get(owner) is session:
                del self._sessions[owner]

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(Closed):
            try:
                connection = Connection(reader, writer)
                if (owner := await self._greet(connection)) is None:
                    return
                while isinstance(message := await connection.receive(_GREETING_S), Ping):
                    connection.send(Pulse(0, message.sent))
                if isinstance(message, Join):
                    await self._host(connection, owner, message)
            finally:
                writer.close()

    async def serve(self, listener: socket.socket) -> None:
        """Until a signal."""
        ended = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, ended.set)
        server = await asyncio.start_server(self._handle, sock=listener)
        await ended.wait()
        server.close()
        await asyncio.gather(*(session.end() for session in self._sessions.values()))
        self._spare.discard()
