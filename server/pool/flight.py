"""A request in flight."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resumed:
    """The worker was lost, and the request goes on in a new one."""

    id: str
