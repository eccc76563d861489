"""Starts, inspects, resizes and stops a cluster's actors, on the Ray that this process is connected to."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorsession._protocol.address import EVERY_INTERFACE
from tensorsession.errors import (
    AlreadyExists,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    Unavailable,
)
from tensorsession_server.cluster import layout
from tensorsession_server.cluster.actor import RUNTIME_ENV, Plan, ShardActor, actor_name, note_record, read_record

# A shard reserves next to nothing, so that any number fit, but goes to no node that has no CPUs to give, as a head.
_CPUS = 0.001
_CALLS_AT_ONCE = 16
_START_SECONDS = 300
_REPORT_SECONDS = 5
_STOP_SECONDS = 600
_UNREPORTED = {"address": None, "status_page": None, "node": None, "pid": None, "restarted": None, "error": None}


def shard_count() -> int:
    """How many run. 0 if no cluster is up."""
    actors = _actors()
    return max(read_record()[0], max(actors) + 1) if actors else 0


def start(plan: Plan, check_peer: Callable[[str], None] | None) -> None:
    """Returns once every shard serves. If one cannot, none is left running."""
    if running := shard_count():
        raise AlreadyExists(
            f"a cluster of {running} shards is up already; see `tensorsession cluster status`, change its size with "
            "`tensorsession cluster resize`, or stop it with `tensorsession cluster down`"
        )
    nodes, members = _nodes(plan), plan.count
    sizes: Sequence[int] = [plan.count]
    places = {shard: (nodes[shard % len(nodes)], True) for shard in range(members)}
    if plan.state_dir is not None:
        seen = _labels(plan.state_dir, nodes)
        if not any(seen.values()):
            seen = _make_folders(plan, plan.state_dir, nodes, places, sizes)
        label, members = layout.check_labels(plan.state_dir, seen, plan.count)
        plan, sizes = dataclasses.replace(plan, cluster_id=label.cluster, count=label.shards), label.sizes
        places = {shard: _place(shard, nodes[shard % len(nodes)], seen) for shard in range(members)}
    note_record(members, sizes)
    made: dict[int, Any] = {}
    try:
        _launch(plan, places, [], made)
        reports = _wait_until_serving(made, members)
        if check_peer is not None:
            _on_nodes(check_peer, {reports[0]["node"]: (reports[-1]["address"],)})
    except BaseException:
        _stop(made)
        raise


def status(timeout: float = _REPORT_SECONDS) -> list[dict[str, Any]]:
    count = shard_count()
    asked = {shard: actor.report.remote() for shard, actor in _actors().items()}
    ray.wait(list(asked.values()), num_returns=len(asked), timeout=timeout)
    reports = []
    for shard in range(count):
        report = {"state": "restarting" if shard in asked else "dead", **_UNREPORTED}
        with contextlib.suppress(RayError, KeyError):
            answer = ray.get(asked[shard], timeout=0)
            report = {name: answer[name] for name in report}
        reports.append({"shard": shard, **report})
    return reports


def stop() -> list[int]:
    """Returns the shards that did not save their state."""
    return _stop(_actors())


def drain_this_node() -> dict[int, bool]:
    """Whether each of its shards saved its state."""
    nodes, actors = {node["NodeID"] for node in ray.nodes() if _is_here(node["NodeManagerAddress"])}, _actors()
    here = [report["shard"] for report in status(4 * _REPORT_SECONDS) if report["node"] in nodes]
    return dict(zip(here, _get([actors[shard].drain.remote() for shard in here], _STOP_SECONDS), strict=True))


def _is_here(host: str) -> bool:
    try:
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        return False
    return True


class RayMembers:
    """The `Members` of a resize."""

    def __init__(self) -> None:
        if not read_record()[0]:
            raise FailedPrecondition("an earlier release started this cluster; stop it and start it again first")
        (self.plan,) = _get([self._actor(0).plan.options(max_task_retries=-1).remote()])
        members, sizes = read_record()
        while members > sizes[-1] and members - 1 not in _actors():  # a resize was killed as it added or removed one
            members -= 1
        self._set_count(members)

    def count(self) -> int:
        return self._members

    def ask(self, shard: int, **step: Any) -> dict[str, Any]:
        give_up = time.monotonic() + _START_SECONDS
        while True:
            actor = self._actor(shard)
            (report,) = _get([actor.report.options(max_task_retries=-1).remote()])
            try:
                answer = ray.get(actor.step.remote(step)) if report["address"] else None
            except RayError:
                answer = Unavailable("its server ended")
            if isinstance(answer, Error):
                raise type(answer)(f"shard {shard}: {answer.message}")
            if answer is not None:
                return answer  # type: ignore[no-any-return]
            if time.monotonic() > give_up:
                raise DeadlineExceeded(f"shard {shard} does not serve; see `tensorsession cluster status`")
            time.sleep(0.1)

    def grow(self, count: int, sizes: Sequence[int]) -> None:
        plan, nodes, before = self.plan, _nodes(self.plan), self._members
        used = [report["node"] for report in status()]
        places: dict[int, tuple[str, bool]] = {}
        for shard in range(before, count):
            places[shard] = min(nodes, key=[*used, *(node for node, _ in places.values())].count), True
        if plan.state_dir is not None and places:
            seen = _make_folders(plan, plan.state_dir, nodes, places, sizes)
            places = {shard: _place(shard, node, seen) for shard, (node, _) in places.items()}
        self._set_count(count)
        made: dict[int, Any] = {}
        try:
            _launch(plan, places, used, made)
            _wait_until_serving(made, count)
        except Error:
            _stop(made)
            if plan.state_dir is not None:
                for shard, (node, _) in reversed(places.items()):
                    _on_nodes(layout.remove_folder, {node: (plan.state_dir, shard)})
            self._set_count(before)
            raise
        self._set_count(count)

    def remove_last(self) -> None:
        last = self._members - 1
        try:
            ray.get(self._actor(last).leave.remote(), timeout=_STOP_SECONDS)
        except RayTaskError as error:
            raise FailedPrecondition(f"shard {last} has stopped, but {error.cause}") from None
        except RayError:  # it ends before it answers
            pass
        while last in _actors():
            ray.kill(self._actor(last))
            time.sleep(0.1)
        self._set_count(last)

    def note(self, sizes: Sequence[int]) -> None:
        note_record(self._members, sizes)

    def _set_count(self, members: int) -> None:
        self._members = members
        note_record(members, read_record()[1])
        _get([actor.count_members.options(max_task_retries=-1).remote(members) for actor in _actors().values()])

    def _actor(self, shard: int) -> Any:
        if (actor := _actors().get(shard)) is None:
            raise FailedPrecondition(f"shard {shard} is dead; bring its node back, and stop and start the cluster")
        return actor


def _launch(plan: Plan, places: Mapping[int, tuple[str, bool]], used: list[str], made: dict[int, Any]) -> None:
    """`used` has the node of each shard that runs already."""
    on_nodes = [*used, *(node for node, _ in places.values())]
    plan = dataclasses.replace(plan, shards_per_node=max(map(on_nodes.count, on_nodes)))
    options = {"num_cpus": _CPUS, "max_restarts": -1, "max_concurrency": _CALLS_AT_ONCE, "runtime_env": RUNTIME_ENV}
    actor: Any = ray.remote(**options)(ShardActor)
    for shard, (node, may_move) in places.items():
        name, strategy = actor_name(shard, plan.count), NodeAffinitySchedulingStrategy(node, soft=may_move)
        made[shard] = actor.options(name=name, lifetime="detached", scheduling_strategy=strategy).remote(plan, shard)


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


def _actors() -> dict[int, Any]:
    actors = {}
    for name in ray.util.list_named_actors():
        if match := re.fullmatch(r"shard-(\d+)-of-\d+", name):
            with contextlib.suppress(ValueError):
                actors[int(match[1])] = ray.get_actor(name)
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


def _labels(directory: str, nodes: list[str]) -> dict[str, list[layout.Label]]:
    return _on_nodes(layout.labels_in, dict.fromkeys(nodes, (directory,)))


def _make_folders(
    plan: Plan, directory: str, nodes: list[str], places: Mapping[int, tuple[str, bool]], sizes: Sequence[int]
) -> dict[str, list[layout.Label]]:
    """For those shards that have none. Returns the labels that each node then sees."""
    found = {label.shard for labels in _labels(directory, nodes).values() for label in labels}
    for shard, (node, _) in places.items():  # in order, so that a kill leaves no gap
        if shard not in found:
            label = layout.Label(plan.cluster_id, shard, sizes[0], tuple(sizes[1:]))
            _on_nodes(layout.write_labels, {node: (directory, [label])})
    return _labels(directory, nodes)


def _place(shard: int, wanted: str, seen: Mapping[str, list[layout.Label]]) -> tuple[str, bool]:
    """A node that has the shard's folder, and whether the shard may move, which it may if all have."""
    able = [node for node, labels in seen.items() if any(label.shard == shard for label in labels)]
    return wanted if wanted in able else able[shard % len(able)], len(able) == len(seen)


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


def _wait_until_serving(actors: Mapping[int, Any], members: int) -> list[dict[str, Any]]:
    """With no limit of its own: a shard with much state takes long to load it."""
    while True:
        reports = _get([actor.report.remote() for actor in actors.values()])
        for shard, report in zip(actors, reports, strict=True):
            if report["error"]:
                raise FailedPrecondition(f"shard {shard} did not start: {report['error']}")
        if all(report["known"] == members for report in reports):
            return reports
        time.sleep(0.1)


def _get(started: list[Any], timeout: float = _START_SECONDS) -> list[Any]:
    try:
        return list(ray.get(started, timeout=timeout))
    except GetTimeoutError:
        raise DeadlineExceeded(f"Ray found no room for the shards in {_START_SECONDS} s; see `ray status`") from None
    except RayError as error:
        cause = str(error.cause if isinstance(error, RayTaskError) else error).strip().rpartition("\n")[2]
        raise FailedPrecondition(
            f"a node of the Ray failed: {cause}; each needs this release of tensorsession installed"
        ) from None
