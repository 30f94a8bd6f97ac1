"""The statistics in Prometheus's terms. They are read at each scrape: nothing is counted twice."""

import itertools
from collections.abc import Iterator
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.server.admin.counters import BOUNDS_S
from paceline.server.admin.stats import Stats, worker_bytes
from paceline.server.pool.status import learning_status
from paceline.server.pool.tutor import Activity

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
COUNTS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "cached_tokens": "Prompt tokens taken from the prefix cache.",
    "output_tokens": "Tokens generated.",
    "rounds": "Rounds of decoding, with a draft or without.",
    "resumes": "Times that a request went on in a new worker.",
}
DRAFTS = {
    "rounds": ("draft_rounds", "Rounds with a draft."),
    "drafted": ("drafted_tokens", "Tokens proposed."),
    "accepted": ("accepted_tokens", "Proposed tokens that were kept."),
}
TIMES = {
    "first_token": ("first_token_seconds", "From a request's arrival to its first token."),
    "duration": ("request_seconds", "From a request's arrival to its end."),
}
KEPT = {
    "answers": "Answers that are kept to learn from.",
    "tokens": "Tokens in the answers that are kept.",
    "bytes": "Disk taken by the answers that are kept.",
}
Samples = dict[tuple[str, ...], float]


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, text: str, samples: Samples, *labels: str
) -> Metric:
    family = kind(f"paceline_{name}", text, labels=["model", *labels])
    for values, value in samples.items():
        family.add_metric(values, value)
    return family


class _Scrape(Collector):
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._models = stats.counters()

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._workers()
        yield from self._learning()

    def _requests(self) -> Iterator[Metric]:
        models = self._models.items()
        samples: Samples = {(m, outcome): n for m, c in models for outcome, n in c.outcomes.items()}
        yield _family(CounterMetricFamily, "requests", "Requests that have ended.", samples, "outcome")
        for key, text in COUNTS.items():
            yield _family(CounterMetricFamily, key, text, {(m,): getattr(c, key) for m, c in models})
        for key, (name, text) in DRAFTS.items():
            samples = {(m, d): getattr(own, key) for m, c in models for d, own in c.drafters.items()}
            yield _family(CounterMetricFamily, name, text, samples, "drafter")
        for key in ("running", "waiting"):
            samples = {(m,): getattr(c, key) for m, c in models}
            yield _family(GaugeMetricFamily, f"requests_{key}", f"Requests {key} now.", samples)
        for key, (name, text) in TIMES.items():
            family = HistogramMetricFamily(f"paceline_{name}", text, labels=["model"])
            bounds = [*(str(float(bound)) for bound in BOUNDS_S), "+Inf"]
            for model, counters in models:
                times = getattr(counters, key)
                family.add_metric(
                    [model], list(zip(bounds, itertools.accumulate(times.counts), strict=True)), times.total
                )
            yield family

    def _workers(self) -> Iterator[Metric]:
        pool = self._stats.pool
        workers = {slot.id: slot.supervisor for slot in pool.slots()}.items()
        samples: Samples = {(m,): worker.restarts for m, worker in workers}
        yield _family(CounterMetricFamily, "worker_restarts", "Workers lost to a crash or a hang.", samples)
        samples = {(m,): worker.state == "ready" for m, worker in workers}
        yield _family(
            GaugeMetricFamily, "model_ready", "1 while the model is loaded and can answer.", samples
        )
        samples = {(slot.id,): worker_bytes(slot) for slot in pool.slots()}
        yield _family(GaugeMetricFamily, "worker_memory_bytes", "Memory held by the model's worker.", samples)
        samples = {(m,): worker.report.prefix_cache_bytes if worker.report else 0 for m, worker in workers}
        yield _family(GaugeMetricFamily, "prefix_cache_bytes", "The prefix cache in memory.", samples)
        yield GaugeMetricFamily("paceline_memory_budget_bytes", "For all workers together.", pool.budget)

    def _learning(self) -> Iterator[Metric]:
        pool = self._stats.pool
        models = [(slot.id, own) for slot in pool.slots() if (own := learning_status(pool, slot.supervisor))]
        for key, text in KEPT.items():
            yield _family(
                GaugeMetricFamily, f"learning_{key}", text, {(m,): getattr(own, key) for m, own in models}
            )
        samples: Samples = {(m,): own.lesson_count for m, own in models}
        yield _family(CounterMetricFamily, "learning_lessons", "Lessons that have ended.", samples)
        samples = {(m, name): own.activity == name for m, own in models for name in get_args(Activity)}
        yield _family(GaugeMetricFamily, "learning_activity", "1 for what it is doing.", samples, "activity")
        samples = {}
        for model, last in ((m, own.lessons[-1]) for m, own in models if own.lessons):
            samples[model, "drafter"] = last.candidate if last.adopted else last.before
            samples[model, "lookup"] = last.lookup
        text = "On held-out answers, at the last lesson."
        yield _family(GaugeMetricFamily, "learning_tokens_per_round", text, samples, "source")


def exposition(stats: Stats) -> bytes:
    return generate_latest(_Scrape(stats))
