"""The output folder: a checkpoint while the run lasts, and then the drafter."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import msgspec

from paceline.engines.drafters.shortlist import Shortlist
from paceline.engines.drafters.source import Weights
from paceline.engines.offline.training.job import Group, RunJob, TrainingError
from paceline.engines.offline.training.student import Student

_VERSION = 1


class Standing(msgspec.Struct):
    """How far a run has come."""

    settings: dict[str, str]  # that must not change on a resume
    groups: dict[str, Group | None] = {}  # of its prompts, by key; more data would be split otherwise
    before: list[tuple[Group | None, float]] = []
    steps: int = 0
    anchors: int = 0
    progress: float = 0.0  # through the schedule
    spent_s: float = 0.0
    replay_s: float = 0.0
    version: int = _VERSION


def write_drafter(folder: Path, student: Student, weights: Weights, shortlist: Shortlist | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stored = {name: array.astype(mx.bfloat16) for name, array in student.export(weights).items()}
    stale = {"auto_map"}
    if not any(name.endswith(".scales") for name in student.frozen):
        stale |= {"quantization", "quantization_config"}
    mx.save_safetensors(str(folder / "model.safetensors"), stored | student.frozen, {"format": "mlx"})
    if shortlist is not None:
        shortlist.save(folder)
    config = {key: value for key, value in student.config.items() if key not in stale}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")  # last: it marks a whole drafter


class Output:
    def __init__(self, job: RunJob) -> None:
        """Raises unless the folder is new, empty, or holds an unfinished run."""
        self.folder, self._work = job.output, job.output / "checkpoint"
        self.untrained = self._work / "untrained"
        self._file = self._work / "state.safetensors"
        for name, path in (("the drafter to start from", job.start), ("the model", Path(job.spec.path))):
            if path is not None and job.output.resolve().is_relative_to(path.resolve()):
                raise TrainingError(f"--output {job.output} would write into {name}; name a new folder")
        taken = job.output.is_file() or any(one != self._work for one in job.output.glob("[!.]*"))
        if taken and not self._file.exists():
            raise TrainingError(
                f"{job.output} exists and is no unfinished run. Name a new folder; "
                "to train a drafter further, give it as --from"
            )

    def resume(self, settings: dict[str, str]) -> tuple[Standing, Weights | None]:
        self._work.mkdir(mode=0o700, parents=True, exist_ok=True)  # now, so that a bad path shows at once
        if not self._file.exists():
            return Standing(settings), None
        afresh = f"or remove {self.folder} to start afresh"
        try:
            saved, metadata = mx.load(str(self._file), return_metadata=True)
            assert isinstance(metadata, dict)
            standing = msgspec.json.decode(str(metadata["standing"]), type=Standing)
        except (RuntimeError, ValueError, KeyError, msgspec.DecodeError) as error:
            raise TrainingError(f"{self._file} cannot be read ({error}). Restore it, {afresh}") from None
        if standing.version != _VERSION:
            raise TrainingError(
                f"{self._file} is of format {standing.version}. Use the release that wrote it, {afresh}"
            )
        if changed := [name for name, value in settings.items() if standing.settings.get(name) != value]:
            raise TrainingError(
                f"{self.folder} holds an unfinished run that differs in {', '.join(changed)}. "
                f"Give the same to resume it, {afresh}"
            )
        return standing, saved  # type: ignore[return-value]

    def save(self, standing: Standing, state: Weights) -> None:
        newer = self._work / "next.safetensors"
        mx.save_safetensors(str(newer), state, {"standing": msgspec.json.encode(standing).decode()})
        newer.replace(self._file)

    def finish(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)
