"""Crash reports: one JSON file each under PACELINE_HOME/crashes. They hold no prompt or answer."""

import logging
import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from paceline import __version__

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_STACK_START = re.compile(r"^(Fatal Python error|Current thread 0x|Thread 0x|Traceback \(most)", re.MULTILINE)
_STDERR_LINES = 60


class CrashReport(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    paceline: str = __version__
    id: str
    time: str  # ISO 8601, UTC
    model: str
    engine: str
    backend: str | None
    pid: int | None
    cause: str
    signal: str | None
    exit_code: int | None
    stage: str
    uptime_s: float
    active_requests: int
    stack: str  # faulthandler's; empty after SIGKILL, which cannot be caught
    stderr: str


def split_output(output: str) -> tuple[str, str]:
    """The stack in a worker's output, and that output's last lines."""
    found = _STACK_START.search(output)
    stack = output[found.start() :].partition("\nExtension modules:")[0].strip() if found else ""
    return stack, "\n".join(line[:500] for line in output.splitlines()[-_STDERR_LINES:])


class CrashReports:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep

    def save(self, report: CrashReport) -> Path | None:
        file = self._folder / f"{report.id}.json"
        partial = file.with_suffix(".partial")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
                stream.write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
            partial.replace(file)
            for old in self._files()[self._keep :] + list(self._folder.glob("*.partial")):
                old.unlink(missing_ok=True)
        except OSError as error:  # a full disk must not stop the recovery
            log.warning("Cannot write a crash report in %s: %s", self._folder, error.strerror)
            return None
        return file

    def recent(self) -> list[CrashReport]:
        """Newest first. Damaged files, and those of another format, are left out."""
        reports = []
        for file in self._files():
            try:
                reports.append(msgspec.json.decode(file.read_bytes(), type=CrashReport))
            except (OSError, ValueError, msgspec.DecodeError):
                continue
        return [report for report in reports if report.format_version == FORMAT_VERSION]

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("*.json"), reverse=True)  # an id starts with its time
