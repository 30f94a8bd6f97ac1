"""The dashboard's files. With an API key, the browser asks for it as a password before it gets any."""

from pathlib import Path

from fastapi import APIRouter, Response

from paceline.server.api.openai.chat import create_chat_completion
from paceline.server.api.transport import JsonRoute
from paceline.server.errors import ApiError

router = APIRouter(include_in_schema=False)
FOLDER = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    # A second line of defence: were model output ever to become markup, it could run and fetch nothing.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

# The chat page's route. Browsers send the password unasked only under /admin, and /v1 does not ask for one.
router.add_api_route(
    "/admin/api/chat", create_chat_completion, methods=["POST"], route_class_override=JsonRoute
)


@router.get("/admin")
@router.get("/admin/")
def get_page() -> Response:
    return get_file("index.html")


@router.get("/admin/static/{name}")
def get_file(name: str) -> Response:
    for path in FOLDER.iterdir():
        if path.name == name and path.suffix in MEDIA_TYPES:
            return Response(path.read_bytes(), media_type=MEDIA_TYPES[path.suffix], headers=HEADERS)
    raise ApiError(404, f"The dashboard has no file {name[:100]!r}", code="not_found")
