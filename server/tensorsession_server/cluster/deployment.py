"""Starts, inspects and stops a cluster's actors, on the Ray that this process is connected to."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorsession._protocol.address import EVERY_INTERFACE
from tensorsession.errors import AlreadyExists, DeadlineExceeded, Error, FailedPrecondition, InvalidArgument
from tensorsession_server.cluster import layout
from tensorsession_server.cluster.actor import Plan, ShardActor, actor_name

# A shard reserves next to nothing, so that any number fit, but goes to no node that has no CPUs to give, as a head.
_CPUS = 0.001
_START_SECONDS = 300
_REPORT_SECONDS = 5
_STOP_SECONDS = 600
_UNREPORTED = {"address": None, "status_page": None, "node": None, "pid": None, "restarted": None, "error": None}


def shard_count() -> int:
    """0 if no cluster is up."""
    found = (re.fullmatch(r"shard-\d+-of-(\d+)", name) for name in ray.util.list_named_actors())
    return max((int(match[1]) for match in found if match), default=0)


def start(plan: Plan, check_peer: Callable[[str], None] | None) -> None:
    """Returns once every shard serves. If one cannot, none is left running."""
    if running := shard_count():
        raise AlreadyExists(
            f"a cluster of {running} shards is up already, and its size cannot change, as its data would be looked for "
            "on other shards; see `tensorsession cluster status`, or stop it with `tensorsession cluster down`"
        )
    nodes = _nodes(plan)
    places = {shard: (nodes[shard % len(nodes)], True) for shard in range(plan.count)}
    if plan.state_dir is not None:
        cluster_id, places = _find_state(plan, plan.state_dir, nodes)
        plan = dataclasses.replace(plan, cluster_id=cluster_id)
    on_nodes = [node for node, _ in places.values()]
    plan = dataclasses.replace(plan, shards_per_node=max(map(on_nodes.count, nodes)))
    actor: Any = ray.remote(num_cpus=_CPUS, max_restarts=-1)(ShardActor)
    made = []
    try:
        for shard, (node, may_move) in places.items():
            name, strategy = actor_name(shard, plan.count), NodeAffinitySchedulingStrategy(node, soft=may_move)
            made.append(actor.options(name=name, lifetime="detached", scheduling_strategy=strategy).remote(plan, shard))
        reports = _wait_until_serving(made)
        if check_peer is not None:
            _on_nodes(check_peer, {reports[0]["node"]: (reports[-1]["address"],)})
    except BaseException:
        _stop(dict(enumerate(made)))
        raise


def status() -> list[dict[str, Any]]:
    count = shard_count()
    asked = {shard: actor.report.remote() for shard, actor in _actors(count).items()}
    ray.wait(list(asked.values()), num_returns=len(asked), timeout=_REPORT_SECONDS)
    reports = []
    for shard in range(count):
        report = {"state": "restarting" if shard in asked else "dead", **_UNREPORTED}
        with contextlib.suppress(RayError, KeyError):
            report = ray.get(asked[shard], timeout=0)
            del report["knows_all"]
        reports.append({"shard": shard, **report})
    return reports


def stop() -> list[int]:
    """Returns the shards that did not save their state."""
    return _stop(_actors(shard_count()))


def _stop(actors: Mapping[int, Any]) -> list[int]:
    asked = {shard: actor.report.remote() for shard, actor in actors.items()}
    alive, _ = ray.wait(list(asked.values()), num_returns=len(asked), timeout=_REPORT_SECONDS)
    stopping = {shard: actor.stop.remote() for shard, actor in actors.items() if asked[shard] in alive}
    saved = set()
    for shard, outcome in stopping.items():
        with contextlib.suppress(RayError):
            saved |= {shard} if ray.get(outcome, timeout=_STOP_SECONDS) else set()
    for actor in actors.values():
        ray.kill(actor)
    return sorted(actors.keys() - saved)


def _actors(count: int) -> dict[int, Any]:
    actors = {}
    for shard in range(count):
        with contextlib.suppress(ValueError):
            actors[shard] = ray.get_actor(actor_name(shard, count))
    return actors


def _nodes(plan: Plan) -> list[str]:
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise FailedPrecondition("this Ray has no node with a CPU to run a shard on; add a worker node")
    if len({node["NodeManagerAddress"] for node in nodes}) > 1 and plan.listen.host not in EVERY_INTERFACE:
        raise InvalidArgument(
            f"this Ray has several machines, whose shards could not reach each other on {plan.listen.host}; pass "
            f"--listen 0.0.0.0:{plan.listen.port}, with --token-file"
        )
    return sorted(node["NodeID"] for node in nodes)


def _find_state(plan: Plan, directory: str, nodes: list[str]) -> tuple[str, dict[int, tuple[str, bool]]]:
    """The cluster's id; and for each shard a node, and whether it may move, which it may if all see its folder."""
    seen = _on_nodes(layout.labels_in, dict.fromkeys(nodes, (directory,)))
    if not any(seen.values()):
        labels = [layout.Label(plan.cluster_id, shard, plan.count) for shard in range(plan.count)]
        shares = {node: (directory, labels[place :: len(nodes)]) for place, node in enumerate(nodes)}
        _on_nodes(layout.write_labels, shares)
        seen = _on_nodes(layout.labels_in, dict.fromkeys(nodes, (directory,)))
    cluster_id, places = layout.check_labels(directory, seen, plan.count), {}
    for shard in range(plan.count):
        able = [node for node in nodes if any(label.shard == shard for label in seen[node])]
        places[shard] = able[shard % len(able)], len(able) == len(nodes)
    return cluster_id, places


def _on_nodes(function: Callable[..., Any], arguments: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    def attempt(*given: Any) -> Any:
        try:
            return function(*given)
        except Error as error:
            return error

    task: Any = ray.remote(num_cpus=0, max_retries=0)(attempt)
    started = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(*given)
        for node, given in arguments.items()
    ]
    results = _get(started)
    for result in results:
        if isinstance(result, Error):
            raise result
    return dict(zip(arguments, results, strict=True))


def _wait_until_serving(actors: list[Any]) -> list[dict[str, Any]]:
    """With no limit of its own: a shard with much state takes long to load it."""
    while True:
        reports = _get([actor.report.remote() for actor in actors])
        for shard, report in enumerate(reports):
            if report["error"]:
                raise FailedPrecondition(f"shard {shard} did not start: {report['error']}")
        if all(report["knows_all"] for report in reports):
            return reports
        time.sleep(0.1)


def _get(started: list[Any]) -> list[Any]:
    try:
        return list(ray.get(started, timeout=_START_SECONDS))
    except GetTimeoutError:
        raise DeadlineExceeded(f"Ray found no room for the shards in {_START_SECONDS} s; see `ray status`") from None
    except RayError as error:
        cause = str(error.cause if isinstance(error, RayTaskError) else error).strip().rpartition("\n")[2]
        raise FailedPrecondition(
            f"a node of the Ray failed: {cause}; each needs this release of tensorsession installed"
        ) from None
