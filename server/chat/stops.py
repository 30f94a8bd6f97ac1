"""Stop strings, matched on text however it is cut."""

from collections.abc import Sequence


def partial_start(text: str, markers: Sequence[str], start: int = 0) -> int:
    """Where the longest ending of `text` that may grow into a marker begins; its length if there is none."""
    earliest = len(text)
    for marker in markers:
        at = text.find(marker[0], max(start, len(text) - len(marker) + 1), earliest)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, earliest)
        if at >= 0:
            earliest = at
    return earliest


class Stops:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.hit: str | None = None

    def feed(self, text: str) -> str:
        """The text that can no longer be part of a stop string."""
        if self.hit is not None:
            return ""
        text = self._held + text
        # The first to be complete wins, as it would if the text came a character at a time.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, at, self.hit = min(found)
            self._held = ""
            return text[:at]
        at = partial_start(text, self._stops)
        self._held = text[at:]
        return text[:at]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
