"""`tensorsession cluster up`, `status` and `down`."""

from __future__ import annotations

import functools
import itertools
import os
import secrets
from typing import Any

import click
from click.core import ParameterSource

from tensorsession_server.cli.options import ADDRESS, FILE
from tensorsession_server.cli.remote import keep_stdout_for_reports, report
from tensorsession_server.cli.serve import serve, settings_from

_MAX_SHARDS = 1000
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
    started = None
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
    for address in filter(None, (*settings.addresses().values(), advertise)):
        if address.port + shards > 2**16:
            raise click.UsageError(f"{shards} shards need more ports than follow {address}; choose a lower one")
    if advertise and not (advertise.port and settings.listen.port):
        raise click.UsageError("--advertise and --listen each need a port other than 0")
    ports = [(flag, address.port) for flag, address in settings.addresses().items() if address.port]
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
    check = functools.partial(check_reachable, plan.membership(0), plan.working_directory, files)
    deployment.start(plan, check if files[0] else None)


@cluster.command()
@_address
@_json
def status(address: str | None, as_json: bool) -> None:
    """Show each shard. It exits with 1 unless all serve."""
    if not _connect(address):
        raise click.ClickException("no cluster is up; start one with `tensorsession cluster up`, or pass --address")
    if not _show_status(as_json):
        raise SystemExit(1)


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
    report(as_json, {"stopped": count, "unsaved": unsaved}, f"Stopped {count} shards" if count else "No cluster is up")
    if unsaved:
        raise click.ClickException(f"shard {', '.join(map(str, unsaved))} was down, or did not save a last snapshot")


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
    return all(shard["state"] == "serving" for shard in shards)
