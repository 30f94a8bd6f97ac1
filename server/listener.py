"""The listening socket. It opens before any download, so a port in use is reported at once."""

import errno
import json
import resource
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from paceline.config.settings import ConfigError

_OPEN_FILES = 10_240  # the most that every version of macOS grants


def allow_many_connections() -> None:
    """macOS grants 256 open files. With those used up by clients, no worker could start."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda item: item[0] != socket.AF_INET)
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        in_use = getattr(error, "errno", None) == errno.EADDRINUSE
        reason = "the port is in use; choose another with --port" if in_use else error
        raise ConfigError(f"Cannot listen on {host}:{port}: {reason}") from None
    # Connections inherit this. asyncio would not set it, because the socket's protocol number is 0.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    return local_url(*listener.getsockname()[:2])


def local_url(host: str, port: int) -> str:
    """An address at which this machine reaches a server that listens there."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host.strip("[]"), host.strip("[]"))
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Downloading(BaseHTTPRequestHandler):
    timeout = 5

    def _answer(self) -> None:
        error = {"message": "The server is downloading a model", "type": "server_error", "param": None}
        content = {"status": "starting", "models": {}, "error": error | {"code": "starting"}}
        body = json.dumps(content).encode()
        length = self.headers.get("Content-Length", "")
        self.rfile.read(min(int(length), 2**20) if length.isdecimal() else 0)  # or closing would reset
        self.send_response(503)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", "10")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = _answer

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def answering_503(listener: socket.socket) -> Iterator[None]:
    """Tells callers to wait, while the main thread downloads."""
    server = ThreadingHTTPServer(("", 0), _Downloading, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
