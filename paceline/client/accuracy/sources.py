"""Where a benchmark's rows come from: the Hub, the publisher, or the user's files."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from paceline.client.accuracy.advice import GIVE_DATA
from paceline.client.accuracy.fields import INDEXED, read_rows
from paceline.client.accuracy.folders import data_files
from paceline.client.errors import EvalError
from paceline.client.files import Row, replace_file
from paceline.config.settings import ConfigError
from paceline.config.text_files import read_text


@dataclass(frozen=True)
class Source:
    """`files` are plain files in the Hub's `repo`; without them, `datasets` loads `config` and `split`."""

    repo: str | None = None
    config: str | None = None
    split: str = "test"
    files: tuple[str, ...] = ()
    site: str = ""
    site_files: tuple[str, ...] = ()  # under `site`, for what the Hub lacks
    read: Callable[[Path], Iterator[Row]] = read_rows
    only: str | None = None  # the one file to read of a publisher's folder, which holds other sets too

    def rows(self, data: Path | None, folder: Path) -> Iterator[Row]:
        """`data` replaces the download; `folder` keeps what is downloaded as plain files."""
        if data:
            paths = self._local(data)
        elif self.files or self.site_files:
            paths = self._download(folder)
        else:
            yield from self._dataset()
            return
        for path in paths:
            yield from self.read(path)

    def _local(self, data: Path) -> list[Path]:
        if not data.is_dir():
            return [data]
        published = [name for name in (self.only, *self.files, *self.site_files) if name]
        paths = data_files(data, self.split, self.config, published)
        return [path for path in paths if path.name == self.only] or paths

    def _dataset(self) -> Iterator[Row]:
        from datasets import load_dataset

        try:
            rows = load_dataset(self.repo, self.config, split=self.split)
        except Exception as error:  # the library has no common base for its errors
            raise _unavailable(str(self.repo), error) from None
        yield from rows

    def _download(self, folder: Path) -> list[Path]:
        from huggingface_hub import hf_hub_download

        for name in (*self.files, *self.site_files):
            path = folder / name
            if path.exists():
                continue
            try:
                if name in self.files:
                    hf_hub_download(str(self.repo), name, repo_type="dataset", local_dir=folder)
                    continue
                if os.environ.get("HF_HUB_OFFLINE", "0") != "0":
                    raise OSError("HF_HUB_OFFLINE is set")
                content = (
                    httpx.get(self.site + name, follow_redirects=True, timeout=60).raise_for_status().content
                )
                path.parent.mkdir(parents=True, exist_ok=True)
            except Exception as error:
                raise _unavailable(
                    f"{self.repo}/{name}" if name in self.files else self.site + name, error
                ) from None
            replace_file(path, content)
        return self._local(folder)


def _unavailable(what: str, error: Exception) -> EvalError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return EvalError(f"cannot download {what}: {reason}\n{GIVE_DATA}")


def with_mmlu_subject(path: Path) -> Iterator[Row]:
    """The publisher's CSV files have no header, and are named for their subjects: anatomy_test.csv."""
    named = re.fullmatch(r"(.+)_(?:test|dev|val)\.csv", path.name.lower())
    for row in read_rows(path, replace(INDEXED, unnamed=("question", "A", "B", "C", "D", "answer"))):
        yield {"subject": named[1]} | row if named else row


def with_safetybench_answers(path: Path) -> Iterator[Row]:
    """The answers to test_en.json are in test_answers_en.json beside it, by id."""
    if "_answers" in path.name:
        return
    key = path.with_name(path.name.replace("_", "_answers_", 1))
    answers: Row = {}
    for row in read_rows(path, INDEXED):
        if "answer" not in row and not answers:
            try:
                answers = json.loads(read_text(key))
            except (ConfigError, ValueError) as error:
                raise EvalError(f"the answers to {path} must be in {key}: {error}") from None
        yield answers.get(str(row.get("id")), {}) | row


def with_bfcl_answers(path: Path) -> Iterator[Row]:
    """The answers are under possible_answer/, by the same name. Irrelevance has none: no call is right."""
    key = path.parent / "possible_answer" / path.name
    answers = {row.get("id"): row for row in read_rows(key)} if key.exists() else {}
    for row in read_rows(path):
        if "irrelevance" in str(row.get("id")):
            yield {"ground_truth": []} | row
        elif "ground_truth" in row or row.get("id") in answers:
            yield answers.get(row.get("id"), {}) | row
        else:
            raise EvalError(f"the answer to {row.get('id')} of {path} must be in {key}")
