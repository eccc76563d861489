"""`tensorsession cluster up`, `status`, `resize`, `drain` and `down`."""

from __future__ import annotations

import functools
import itertools
import os
import secrets
from collections.abc import Mapping
from typing import Any

import click
from click.core import ParameterSource

from tensorsession_server.cli.options import ADDRESS, FILE, TIME
from tensorsession_server.cli.remote import keep_stdout_for_reports, report
from tensorsession_server.cli.serve import serve, settings_from

_MAX_SHARDS = 1000
_FENCE_SECONDS = 15
# Of the flags of `serve`, those that differ from shard to shard.
_PER_SHARD = "listen", "direct_listen", "metrics_listen", "state_dir", "announce_as_json"

_address = click.option(
    "--address",
    envvar="RAY_ADDRESS",
    metavar="RAY",
    help="The Ray to use: HOST:PORT, ray://HOST:PORT or auto.  [default: RAY_ADDRESS, or else a local one]",
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group()
def cluster() -> None:
    """Run several servers as shards of one cluster, on Ray."""


@cluster.command()
@click.option("--shards", type=click.IntRange(1, _MAX_SHARDS), required=True, metavar="COUNT", help="How many.")
@_address
@click.option("--advertise", type=ADDRESS, help="Where shard 0 is reached, if ports are mapped; the next port is 1's.")
@click.option("--tls-ca", type=FILE, help="The authority by which shards check each other's --tls-cert.")
@click.option("--tls-server-name", metavar="NAME", help="The name that they look for in it.")
@_json
@click.pass_context
def up(context: click.Context, /, shards: int, address: str | None, as_json: bool, **flags: Any) -> None:
    """Start the shards, and return once all serve.

    The flags of `serve` hold for each shard. The ports of --listen, --direct-listen and --metrics-listen are shard 0's,
    and the others' follow. Each has a folder of its own in --state-dir. Those on one node share its default
    --max-memory.
    """
    from tensorsession_server.cluster import local_ray, ray_link

    own = {name: flags.pop(name) for name in ("advertise", "tls_ca", "tls_server_name")}
    _check(shards, own["advertise"], flags)
    ray_link.require_ray()
    started, own["fence_seconds"] = None, _FENCE_SECONDS if address else None
    if not address:
        os.environ.update(local_ray.ENVIRONMENT)
        address = (local_ray.find() or (started := local_ray.start())).address
    try:
        _use_ray(address)
        _start(context, shards, own, flags)
    except BaseException:
        if started is not None:
            _stop_local_ray()
        raise
    _show_status(as_json)


up.params += [flag for flag in serve.params if flag.name != "announce_as_json"]


def _check(shards: int, advertise: Any, flags: dict[str, Any]) -> None:
    settings = settings_from(flags)
    for address in settings.addresses().values():
        settings.access.check_exposure(address)
    if advertise and not (advertise.port and settings.listen.port):
        raise click.UsageError("--advertise and --listen each need a port other than 0")
    _check_ports(shards, advertise, settings.addresses())


def _check_ports(shards: int, advertise: Any, addresses: Mapping[str, Any]) -> None:
    for address in filter(None, (*addresses.values(), advertise)):
        if address.port + shards > 2**16:
            raise click.UsageError(f"{shards} shards need more ports than follow {address}; choose a lower one")
    ports = [(flag, address.port) for flag, address in addresses.items() if address and address.port]
    for (_, first), (flag, other) in itertools.combinations(ports, 2):
        if abs(first - other) < shards:
            raise click.UsageError(f"the shards listen on ports {first} to {first + shards - 1}; move {flag}")


def _start(context: click.Context, shards: int, own: dict[str, Any], flags: dict[str, Any]) -> None:
    from tensorsession_server.cluster import deployment
    from tensorsession_server.cluster.actor import Plan
    from tensorsession_server.cluster.member import check_reachable

    given = []
    for flag in serve.params:
        name = str(flag.name)
        if name not in _PER_SHARD and context.get_parameter_source(name) != ParameterSource.DEFAULT:
            is_switch = getattr(flag, "is_flag", False)
            given += [flag.opts[0]] * bool(flags[name]) if is_switch else [f"{flag.opts[0]}={flags[name]}"]
    plan = Plan(
        cluster_id=secrets.token_hex(8),
        count=shards,
        listen=flags["listen"],
        direct_listen=flags["direct_listen"],
        metrics_listen=flags["metrics_listen"],
        state_dir=flags["state_dir"] and os.path.abspath(os.path.expanduser(flags["state_dir"])),
        flags=given,
        working_directory=os.getcwd(),
        shards_per_node=shards,
        secret=secrets.token_hex(32),
        **own,
    )
    files = [flags[name] for name in ("tls_cert", "tls_key", "tls_client_ca")]
    check = functools.partial(check_reachable, plan.membership(0, shards, [shards]), plan.working_directory, files)
    deployment.start(plan, check if files[0] else None)


@cluster.command()
@_address
@_json
def status(address: str | None, as_json: bool) -> None:
    """Show each shard. It exits with 1 unless all serve."""
    _require_cluster(address)
    if not _show_status(as_json):
        raise SystemExit(1)


@cluster.command()
@click.option("--shards", type=click.IntRange(1, _MAX_SHARDS), required=True, metavar="COUNT", help="How many.")
@click.option(
    "--take-timeout",
    type=TIME,
    default="10s",
    show_default=True,
    help="How long the takes on maps that move may go on, before their items go back.",
)
@click.option("--force", is_flag=True, help="End the sessions of shards that leave, and drop what cannot be moved.")
@_address
@_json
def resize(shards: int, take_timeout: float, force: bool, address: str | None, as_json: bool) -> None:
    """Change the number of shards, while clients run.

    Calls on what moves wait meanwhile. If it is interrupted, run it again. A shard that leaves gives up its maps at
    once, and runs on for as long as it has sessions.
    """
    _require_cluster(address)
    from tensorsession_server.cluster import coordinator, deployment

    members = deployment.RayMembers()
    _check_ports(shards, members.plan.advertise, members.plan.addresses())
    say = functools.partial(click.echo, err=True)
    done = coordinator.resize(members, shards, take_timeout=take_timeout, force=force, say=say)
    text = f"The cluster has {shards} shards" + f", and had {done.before}" * (done.before != shards)
    if done.leaving:
        text += (
            f". Shard {done.leaving[-1]} has no maps now, but still runs, because {done.cause}; run this again later "
            "to stop it, or pass --force"
        )
    report(as_json, {"shards": shards, "before": done.before, "leaving": done.leaving}, text)


@cluster.command()
@_address
@_json
def drain(address: str | None, as_json: bool) -> None:
    """Stop the shards of this node, which save their state, before the node's container stops.

    Ray starts them on other nodes once this one has stopped, or here again after a minute.
    """
    _require_cluster(address)
    from tensorsession_server.cluster import deployment

    saved = deployment.drain_this_node()
    _report_stop(as_json, len(saved), [shard for shard in saved if not saved[shard]], "This node has no shards")


@cluster.command()
@_address
@_json
def down(address: str | None, as_json: bool) -> None:
    """Stop the shards, which save their state, and the local Ray if they ran on one."""
    count, unsaved = _connect(address), []
    if count:
        from tensorsession_server.cluster import deployment

        unsaved = deployment.stop()
    if not address:
        _stop_local_ray()
    _report_stop(as_json, count, unsaved, "No cluster is up")


def _report_stop(as_json: bool, count: int, unsaved: list[int], if_none: str) -> None:
    report(as_json, {"stopped": count, "unsaved": unsaved}, f"Stopped {count} shards" if count else if_none)
    if unsaved:
        raise click.ClickException(f"shard {', '.join(map(str, unsaved))} was down, or did not save a last snapshot")


def _require_cluster(address: str | None) -> None:
    if not _connect(address):
        raise click.ClickException("no cluster is up; start one with `tensorsession cluster up`, or pass --address")


def _connect(address: str | None) -> int:
    """Returns how many shards the Ray has."""
    from tensorsession_server.cluster import local_ray, ray_link

    ray_link.require_ray()
    if not address:
        if (found := local_ray.find()) is None:
            return 0
        os.environ.update(local_ray.ENVIRONMENT)
        address = found.address
    _use_ray(address)
    from tensorsession_server.cluster import deployment

    return deployment.shard_count()


def _use_ray(address: str) -> None:
    from tensorsession_server.cluster import ray_link

    keep_stdout_for_reports()  # Ray prints its notices there, such as of a node's death, even with log_to_driver off
    ray_link.connect(address)


def _stop_local_ray() -> None:
    from tensorsession_server.cluster import local_ray

    if found := local_ray.find():
        import ray

        ray.shutdown()
        local_ray.stop(found)


def _show_status(as_json: bool) -> bool:
    from tensorsession_server.cli.tables import shard_lines
    from tensorsession_server.cluster import deployment

    shards = deployment.status()
    report(as_json, {"shards": shards}, "\n".join(shard_lines(shards)))
    return all(shard["state"] in ("serving", "leaving") for shard in shards)
