"""What every request passes before it reaches a route."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.config.settings import Settings
from paceline.server.errors import ApiError
from paceline.server.guards.access import Access
from paceline.server.guards.body import read_body, replay


class Guards:
    """In order: the host and origin, CORS, the key, then the body. So an allowed page can read a 401."""

    def __init__(
        self, app: ASGIApp, settings: Settings, respond: Callable[[str, ApiError], Response]
    ) -> None:
        self._app, self._limits, self._respond = app, settings.limits, respond
        self._access = Access(settings)
        self._inner: ASGIApp = self._admit
        if self._access.origins is not None:
            self._inner = CORSMiddleware(
                self._admit,
                allow_origin_regex=self._access.origins.pattern,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["Retry-After", "x-should-retry"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif error := self._access.check_page(scope["path"], Headers(scope=scope)):
            await self._respond(scope["path"], error)(scope, receive, send)
        else:
            await self._inner(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, client = Headers(scope=scope), scope.get("client")
        try:
            if error := self._access.check_caller(scope["path"], headers, client[0] if client else ""):
                raise error
            body = await read_body(scope["path"], headers, receive, self._limits)
            receive = replay(body, receive)
        except ApiError as refusal:
            await self._respond(scope["path"], refusal)(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._app(scope, receive, send)
