"""`tensorsession check`."""

from __future__ import annotations

import json
from pathlib import Path

import click

_MAX_SHOWN_FAULTS = 50


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--fetch", "fetches", multiple=True, metavar="NAME", help="Check only what this needs. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help='Print {"can_run", "faults", "unsupported_ops"}.')
def check(model: Path, fetches: tuple[str, ...], as_json: bool) -> None:
    """Tell whether a TensorFlow graph can run here.

    MODEL is a GraphDef, a MetaGraphDef or a SavedModel, as binary, text or JSON. It needs no server. The exit status
    is 0 if the graph can run, 1 if it cannot, and 2 if the file cannot be read.
    """
    from tensorsession._protocol.text import quote
    from tensorsession.errors import NotFound
    from tensorsession_server.cli.graph_file import read_graph
    from tensorsession_server.engine.review import review
    from tensorsession_server.engine.support import MISSING, REFUSED_OPS

    try:
        found = review(read_graph(model), fetches)
    except NotFound as error:
        raise click.UsageError(f"--fetch: {error.message}") from None
    can_run = not found.faults and not found.unsupported
    unsupported = sorted(found.unsupported.items())
    if as_json:
        ops = [
            {"op": op, "refused": op in REFUSED_OPS, "reason": REFUSED_OPS.get(op, MISSING), "nodes": nodes}
            for op, nodes in unsupported
        ]
        click.echo(json.dumps({"can_run": can_run, "faults": found.faults, "unsupported_ops": ops}))
    else:
        click.echo(f"{click.format_filename(model)} {'can run' if can_run else 'cannot run:'}")
        for fault in found.faults[:_MAX_SHOWN_FAULTS]:
            click.echo(f"  fault: {fault}")
        if len(found.faults) > _MAX_SHOWN_FAULTS:
            click.echo(f"  and {len(found.faults) - _MAX_SHOWN_FAULTS} more faults, which --json lists")
        for op, nodes in unsupported:
            where = f"node {quote(nodes[0])}" + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
            verdict = "refused" if op in REFUSED_OPS else "missing"
            click.echo(f"  {verdict}: {quote(op)[1:-1]} ({where}): {REFUSED_OPS.get(op, MISSING)}")
        if unsupported and not fetches:
            click.echo("Only a run that needs one of these ops fails. Name a run's outputs with --fetch to check it.")
    if not can_run:
        raise SystemExit(1)
