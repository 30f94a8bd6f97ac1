"""The pool's interface."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from paceline.engines.messages import Finished, Ready, Request, Started, Tokens
from paceline.server.pool.catalog import Served
from paceline.server.pool.flight import Resumed


class Lease(Protocol):
    @property
    def ready(self) -> Ready: ...

    def generate(self, request: Request) -> AsyncGenerator[Started | Tokens | Finished | Resumed, None]: ...


class Pool(Protocol):
    def resolve(self, name: str | None) -> Served: ...

    def listing(self) -> list[Served]: ...

    def lease(self, served: Served) -> AbstractAsyncContextManager[Lease]: ...
