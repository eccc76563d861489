"""Prometheus metrics. All but those of calls are read from the state when they are asked for."""

from __future__ import annotations

import heapq
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorsession import __version__
from tensorsession._protocol.messages import ListResources
from tensorsession.errors import Error
from tensorsession_server.dispatch.call import Call
from tensorsession_server.listeners.authentication import Authenticator
from tensorsession_server.monitoring.listing import MAX_LIMIT, listing_of
from tensorsession_server.monitoring.users import Users
from tensorsession_server.sessions import census
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.replies import Reply
from tensorsession_server.sessions.tenant import Tenant

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKET_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0)
# By name: the field of MapStats, and its meaning.
_MAP_METRICS = {
    "items": ("size", "Items that a pop could have now."),
    "incomplete_items": ("incomplete_size", "Items that lack some fields."),
    "taken_items": ("taken", "Items that are taken and not committed."),
    "capacity_items": ("capacity", "The map's capacity; 0 if it has none."),
    "held_bytes": ("held_bytes", "The size of its items."),
    "waiting_producers": ("waiting_producers", "Blocked puts."),
    "waiting_consumers": ("waiting_consumers", "Blocked pops, peeks and takes."),
    "puts_total": ("total_put", "Items that have become complete."),
    "pops_total": ("total_popped", "Items that have been popped or committed."),
    "expired_total": ("total_expired", "Items that expire_after has dropped."),
    "dead_lettered_total": ("total_dead_lettered", "Items that have moved to the dead-letter map."),
}
_GROUP_METRICS = {
    "backlog_items": ("backlog", "Items that the consumer group has yet to take."),
    "oldest_wait_seconds": ("oldest_wait", "The age of the oldest of those."),
}
_REPLAY_METRICS = {
    "items": ("size", "Items in the buffer."),
    "held_bytes": ("held_bytes", "Their size, as they are stored."),
    "waiting_inserters": ("waiting_inserters", "Blocked inserts."),
    "waiting_samplers": ("waiting_samplers", "Blocked samples."),
    "added_total": ("total_added", "Items that have been added."),
    "sampled_total": ("total_sampled", "Draws that have been made."),
    "evicted_total": ("total_evicted", "Items that have left for a limit."),
    "retired_total": ("total_retired", "Items that have left for max_times_sampled."),
}
_MODEL_METRICS = {
    "version": ("version", "The version that calls get."),
    "waiting_calls": ("waiting_calls", "Calls that are waiting for a batch."),
    "run_seconds_total": ("run_seconds", "Time that batches have taken."),
    "restarts_total": ("restarts", "Workers that were replaced after a crash or a hang."),
}
_MODEL_HISTOGRAMS = {"batch_rows": "Rows of each batch.", "queue_seconds": "Each call's wait for its batch to begin."}


class _Tally:
    """The calls of one method by one tenant. Only the event loop counts, so it needs none of a Histogram's locks."""

    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.buckets = [0] * (len(_BUCKET_SECONDS) + 1)
        self.seconds = 0.0

    def add(self, outcome: Reply | Error, started: float) -> None:
        seconds = time.perf_counter() - started
        self.seconds += seconds
        self.buckets[bisect_left(_BUCKET_SECONDS, seconds)] += 1
        self.statuses[outcome._status if isinstance(outcome, Error) else "OK"] += 1


class Metrics:
    def __init__(self, host: Host, authenticator: Authenticator, users: Users) -> None:
        self._host = host
        self._authenticator = authenticator
        self._tallies: defaultdict[Tenant, defaultdict[str, _Tally]] = defaultdict(lambda: defaultdict(_Tally))
        self._users = users

    def count(self, call: Call, outcome: Reply | Error, started: float) -> None:
        self._tallies[call.tenant][call.method.name].add(outcome, started)

    def read(self, tenant: Tenant, *, draining: bool) -> list[Metric]:
        """The tenant's own figures, and the server's totals."""
        own = *_of_state(tenant, self._users), *_of_models(tenant), *self._of_calls(tenant)
        return [*self._of_server(draining), *own]

    def _of_server(self, draining: bool) -> Iterator[Metric]:
        account = self._host.account
        yield _single("build_info", "Always 1.", 1, version=__version__)
        yield _single("server_draining", "1 while the server is stopping.", draining)
        yield _single("server_used_bytes", "What all tenants use.", account.used)
        yield _single("server_memory_limit_bytes", "The value of --max-memory.", account.limit)
        yield _single(
            "server_unauthenticated_total", "Calls refused for their credentials.", self._authenticator.refusals
        )

    def _of_calls(self, tenant: Tenant) -> Iterator[Metric]:
        calls = _family("calls_total", "Calls that have ended.", "tenant", "method", "status")
        seconds = HistogramMetricFamily(
            "tensorsession_call_seconds", "Time in the server, waiting included.", labels=("tenant", "method")
        )
        for method, tally in self._tallies[tenant].items():
            for status, count in tally.statuses.items():
                calls.add_metric((tenant.name, method, status), count)
            buckets = zip((*map(str, _BUCKET_SECONDS), "+Inf"), accumulate(tally.buckets), strict=True)
            seconds.add_metric((tenant.name, method), list(buckets), tally.seconds)
        yield from (calls, seconds)


def _of_state(tenant: Tenant, users: Users) -> Iterator[Metric]:
    listing = listing_of(tenant, ListResources(MAX_LIMIT, blocked_first=True))
    blocked = [(place, found) for place in census.places(tenant) if (found := users.blocked_on(place.resource))]
    longest = max((each.seconds for _, found in blocked for each in found), default=0)
    for name, meaning, value in (
        ("held_bytes", "Tensors in state.", listing.held_bytes),
        ("used_bytes", "All that counts toward the memory limit.", listing.used_bytes),
        ("memory_limit_bytes", "The limit on used_bytes.", listing.memory_limit),
        ("kept_reply_bytes", "Replies kept for retries.", tenant.replies.nbytes),
        ("sessions", "Open sessions.", listing.session_count),
        ("handles", "Live handles.", listing.handle_count),
        ("tensor_arrays", "Open TensorArrays.", listing.tensor_array_count),
        ("maps", "Staging maps, shared and private.", listing.map_count),
        ("models", "Loaded models.", listing.model_count),
        ("waiters", "Blocked operations.", listing.wait_count),
        ("longest_wait_seconds", "The age of the oldest.", longest),
    ):
        yield _single(name, meaning, value, tenant=tenant.name)
    for name, (field, meaning) in _MAP_METRICS.items():
        values: Counter[tuple[str, ...]] = Counter()  # a name can have an ordered and an unordered map
        for listed in listing.maps:
            if not listed.session:
                values[tenant.name, listed.stats.container, listed.stats.shared_name] += (
                    getattr(listed.stats, field) or 0
                )
        family = _family(f"map_{name}", meaning, "tenant", "map_container", "map")
        for labels, value in values.items():
            family.add_metric(labels, value)
        yield family
    for name, (field, meaning) in _GROUP_METRICS.items():
        family = _family(f"map_group_{name}", meaning, "tenant", "map_container", "map", "consumer_group")
        for shared in (listed.stats for listed in listing.maps if not listed.session):
            for group in shared.consumer_groups:
                family.add_metric(
                    (tenant.name, shared.container, shared.shared_name, group.name), getattr(group, field)
                )
        yield family
    for name, (field, meaning) in _REPLAY_METRICS.items():
        family = _family(f"replay_{name}", meaning, "tenant", "buffer_container", "buffer")
        for stats in listing.replay_buffers:
            family.add_metric((tenant.name, stats.buffer.container, stats.buffer.name), getattr(stats, field))
        yield family
    stalls: dict[tuple[str, ...], float] = {}
    for place, found in blocked:
        for each in () if place.owner else found:
            labels = (
                tenant.name,
                place.resource.noun,
                place.container,
                place.name,
                "producer" if each.producing else "consumer",
            )
            stalls[labels] = max(each.seconds, stalls.get(labels, 0))
    meaning = "How long the oldest caller has waited, or has retried with no success."
    family = _family("blocked_seconds", meaning, "tenant", "kind", "resource_container", "resource", "role")
    for labels in heapq.nlargest(MAX_LIMIT, stalls, key=stalls.__getitem__):
        family.add_metric(labels, stalls[labels])
    yield family


def _of_models(tenant: Tenant) -> Iterator[Metric]:
    models = {model.label: model for model in tenant.models}  # of two loads of a file that changed, the later
    for name, (field, meaning) in _MODEL_METRICS.items():
        family = _family(f"model_{name}", meaning, "tenant", "model")
        for label, model in models.items():
            family.add_metric((tenant.name, label), getattr(model.stats(), field))
        yield family
    for name, meaning in _MODEL_HISTOGRAMS.items():
        histograms = HistogramMetricFamily(f"tensorsession_model_{name}", meaning, labels=("tenant", "model"))
        for label, model in models.items():
            found = getattr(model.tally, name)
            buckets = zip((*map(str, map(float, found.bounds)), "+Inf"), accumulate(found.counts), strict=True)
            histograms.add_metric((tenant.name, label), list(buckets), found.total)
        yield histograms


def _family(name: str, meaning: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"tensorsession_{name}", meaning, labels=labels)


def _single(name: str, meaning: str, value: float, **labels: str) -> Metric:
    family = _family(name, meaning, *labels)
    family.add_metric(list(labels.values()), value)
    return family


class _Read(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def exposition(families: list[Metric]) -> tuple[str, str]:
    """The text, with the process's metrics too, and its content type."""
    registry = CollectorRegistry()
    registry.register(_Read(families))
    ProcessCollector(registry=registry)
    return generate_latest(registry).decode(), _CONTENT_TYPE
