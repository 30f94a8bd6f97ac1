"""A quantising run: probe the model, quantise each layer in a few forms, choose among them, and measure."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import mlx.core as mx
import msgspec
import numpy as np
from mlx import nn

from paceline.engines.backends.choice import choose_backend
from paceline.engines.backends.protocol import Backend
from paceline.engines.models.base import LoadError, tensors
from paceline.engines.models.identity import checkpoint_identity
from paceline.engines.models.readers import Tensors
from paceline.engines.models.source import LIBRARY_ERRORS, Source, open_source
from paceline.engines.offline.quantizing.allocation import Option, allocate, worth_trying
from paceline.engines.offline.quantizing.divergence import count_packed, count_weights, open_reference
from paceline.engines.offline.quantizing.effort import choose_effort
from paceline.engines.offline.quantizing.forms import guess, sizes
from paceline.engines.offline.quantizing.job import Job, Quality, QuantizingError
from paceline.engines.offline.quantizing.layers import LayerRun, Options, Probed, stored_name
from paceline.engines.offline.quantizing.matrices import Matrices, Matrix, in_parts
from paceline.engines.offline.quantizing.output import PARTS, Output, beside_the_model
from paceline.engines.offline.quantizing.sensitivity import Probe, Sensitivity
from paceline.engines.offline.quantizing.walk import Walk, give_back
from paceline.engines.offline.training.job import Stopped, Watcher

_DOUBT = 2.5  # how far a guessed loss may be from the measured one
_FREED_BYTES = 2**26
_NOTABLE_BITS = 0.25
_LITTLE = 0.02  # of the weights


class _Run:
    def __init__(self, job: Job, output: Output, backend: Backend, watcher: Watcher) -> None:
        self._job, self._output, self._backend, self._watcher = job, output, backend, watcher
        source = open_source(job.model)
        for sentence in source.warnings:
            watcher.say(f"Note: {sentence}.")
        matrices = [one for one in Matrices(source.language, backend).all() if one.least]
        if not matrices:
            raise QuantizingError(f"{job.model} is quantised already, or its widths are not multiples of 32")
        kept = beside_the_model(source)
        self._weights = count_weights(source.language) + count_packed(kept)
        stored = sum(x.nbytes for x in (*tensors(source.language.parameters()).values(), *kept.values()))
        self._fixed = stored - sum(one.weight.nbytes for one in matrices)
        rounded = sum(one.size for one in matrices)
        share = 1 - rounded / self._weights
        staying = f"{share:.0%} of the weights stay as they are (a tower, an MTP head, or quantised layers)"
        self._budget = job.bits * self._weights / 8 - self._fixed
        self._sizes = {one.path: list(sizes(one)) for one in matrices}
        self._shapes = [one.shape for one in matrices]
        least, most = (
            sum(pick(size for *_, size in own) for own in self._sizes.values()) for pick in (min, max)
        )
        if not least <= self._budget <= most:
            low, high = (800 * (size + self._fixed) / self._weights for size in (least, most))
            raise QuantizingError(
                f"--bits must be from {math.ceil(low) / 100} to {math.floor(high) / 100} for this model, "
                f"since scales count{f' and {staying}' * (share > _LITTLE)}"
            )
        if (left := 8 * self._budget / rounded) < job.bits - _NOTABLE_BITS and share > _LITTLE:
            watcher.say(f"Note: {staying}, which leaves the others {left:.1f} bits.")

    def _advance(self, stage: str, share: float, detail: str = "") -> None:
        if self._watcher.stopping:
            raise Stopped
        self._watcher.advance(stage, share, detail)

    def _open(self) -> tuple[Walk, Matrices]:
        give_back()
        walk = Walk(open_source(self._job.model), self._backend)
        return walk, Matrices(walk.source.language, self._backend)

    def _probe(self) -> None:
        job, stage = self._job, "Measuring where bits matter"
        self._advance(stage, 0)
        effort = choose_effort(job, self._shapes, self._watcher.say)
        sequences = effort.probes(job.calibration)
        (walk, matrices), tokens, options = self._open(), sum(map(len, sequences)), Options()
        steps = iter(range(1, 2 * len(walk.layers) + 1))

        def note(own: Sequence[Matrix]) -> None:
            for one in own:
                if one.least and one.path in probe.found:
                    options[one.path] = guess(one, probe.found[one.path], tokens)

        probe = Probe(
            walk, matrices, lambda: self._advance(stage, next(steps) / (2 * len(walk.layers))), note
        )
        probe.run(sequences)
        for reason in probe.failures:
            self._watcher.say(f"Note: some layers give no gradients, so their widths are guessed ({reason}).")
        options = {path: own for path, own in options.items() if 0 < own[0].loss < math.inf}
        # What has no gradient takes 8 bits if it is little, else the mean width, if the rest have enough.
        unknown = {path: own for path, own in self._sizes.items() if path not in options}
        little = sum(one.size for one in matrices.all() if one.path in unknown) < _LITTLE * self._weights
        for most in (*[8] * little, math.ceil(job.bits - 0.5), math.floor(job.bits - 0.5), 0):
            for path, own in unknown.items():
                bits = max([min(one[0] for one in own), *(one[0] for one in own if one[0] <= most)])
                options[path] = [
                    Option(*min((one for one in own if one[0] == bits), key=lambda one: one[2]), 0)
                ]
            if sum(min(one.size for one in own) for own in options.values()) <= self._budget:
                break
        chosen, price = allocate(options, self._budget)
        wanted = {path: worth_trying(own, chosen[path], price, _DOUBT) for path, own in options.items()}
        arrays = {
            f"{path}.{name}": mx.array(np.nan_to_num(getattr(found, name), posinf=0))
            for path, found in probe.found.items()
            for name in Sensitivity.ARRAYS
            if getattr(found, name).size  # MLX saves no empty array
        }
        uses = {path: found.uses for path, found in probe.found.items()}
        self._output.save("probe", Probed(effort, tokens, uses, wanted), arrays)

    def _write(self, names: list[str]) -> dict[str, Option]:
        self._advance("Writing", 0)
        options, saved = Options(), Tensors()
        for name in names:
            if (loaded := self._output.load(name, Options)) is None:
                raise QuantizingError(
                    f"a file in {self._output.work} was changed; the same command makes it again"
                )
            options |= loaded[0]
            saved |= loaded[1]
        chosen, _ = allocate(options, self._budget)
        made = {name: x for name, x in saved.items() if "@" not in name}
        made |= {
            f"{path}.{part}": saved[stored_name(path, one, part)]
            for path, one in chosen.items()
            for part in PARTS
        }
        del saved, loaded
        self._output.write(
            open_source(self._job.model), made, {path: one[:2] for path, one in chosen.items()}
        )
        return chosen

    def _plain(self, size: int) -> tuple[str, Source, int]:
        """MLX's own rounding, in the one width and group that come nearest to that size."""

        def forms(bits: int, group: int) -> dict[str, tuple[int, int, int]]:
            def distance(one: tuple[int, int, int]) -> tuple[int, int]:
                return abs(one[0] - bits), abs(one[1] - group)

            return {path: min(own, key=distance) for path, own in self._sizes.items()}

        def total(pair: tuple[int, int]) -> int:
            return self._fixed + sum(one[2] for one in forms(*pair).values())

        pairs = sorted({one[:2] for own in self._sizes.values() for one in own})
        bits, group = pair = min(pairs, key=lambda pair: abs(total(pair) - size))
        source, chosen = open_source(self._job.model), forms(bits, group)
        weights = {path: layer.weight for path, layer in source.language.named_modules() if path in chosen}
        entries = {path: {"bits": one[0], "group_size": one[1]} for path, one in chosen.items()}
        nn.quantize(source.language, class_predicate=lambda path, _: entries.get(path, False))
        for path, layer in source.language.named_modules():
            if path in weights:
                layer.weight, layer.scales, layer.biases = in_parts(
                    mx.quantize, weights.pop(path), layer.group_size, layer.bits
                )
        return f"plain rounding to {bits} bits in groups of {group}", source, total(pair)

    def _measure(self, size: int) -> list[Quality]:
        job = self._job

        def advance(part: int, share: float) -> None:
            self._advance("Measuring the result", (part + share) / 3)

        with open_reference(
            open_source(job.model), job.held_out, self._backend, partial(advance, 0), self._output.work
        ) as reference:
            ours = reference.compare(
                "calibrated", open_source(job.output), size, self._weights, partial(advance, 1)
            )
            return [ours, reference.compare(*self._plain(size), self._weights, partial(advance, 2))]

    def run(self) -> list[Quality]:
        if self._output.load("probe", Probed) is None:
            self._probe()
        else:
            self._watcher.say(f"Resuming the run in {self._job.output}.")
        probed = self._output.load("probe", Probed)
        assert probed is not None
        names = LayerRun(
            *self._open(), self._job, self._output, *probed, partial(self._advance, "Quantising")
        ).run()
        give_back()
        chosen = self._write(names)
        return self._measure(self._fixed + sum(one.size for one in chosen.values()))


def quantize(job: Job, watcher: Watcher) -> list[Quality]:
    """The result's quality, and that of plain rounding. Raises QuantizingError or Stopped."""
    output, backend = Output(job), choose_backend(kernels=True, threads=job.threads, warn=watcher.say)
    mx.set_cache_limit(_FREED_BYTES)
    if not job.text_given and (saved := output.load("text", tuple[list[list[int]], list[list[int]]])):
        job = replace(job, calibration=saved[0][0], held_out=saved[0][1])
    text = hashlib.blake2b(msgspec.msgpack.encode(job.calibration), digest_size=12).hexdigest()
    settings = {"--model": checkpoint_identity(job.model), "--bits": str(job.bits), "--data": text}
    try:
        run = _Run(job, output, backend, watcher)
        with output.resumed(settings | {"--minutes": str(job.minutes)}):
            if not job.text_given:
                output.save("text", (job.calibration, job.held_out))
            qualities = run.run()
            output.finish()
    except OSError as error:
        raise QuantizingError(f"{error.filename or job.output}: {error.strerror or error}") from error
    except (LoadError, *LIBRARY_ERRORS) as error:
        raise QuantizingError(f"{job.model} cannot be quantised: {str(error).strip()[:600]}") from error
    return qualities
