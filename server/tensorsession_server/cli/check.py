"""`tensorsession check`."""

from __future__ import annotations

import json
from pathlib import Path

import click

_MAX_SHOWN_FAULTS = 50


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--fetch", "fetches", multiple=True, metavar="NAME", help="Check only what this needs. Repeatable.")
@click.option("--signature", metavar="NAME", help="Check only this signature of a SavedModel, and not all of them.")
@click.option("--json", "as_json", is_flag=True, help='Print {"can_run", "faults", "unsupported_ops", "file_ops"}.')
def check(model: Path, fetches: tuple[str, ...], signature: str | None, as_json: bool) -> None:
    """Tell whether a TensorFlow graph can run here.

    MODEL is a GraphDef, a MetaGraphDef or a SavedModel, as binary, text or JSON. It needs no server. The exit status
    is 0 if the graph can run, 1 if it cannot, and 2 if the file cannot be read.
    """
    from tensorsession._protocol.text import quote
    from tensorsession.errors import NotFound
    from tensorsession_server.cli.graph_file import read_graph
    from tensorsession_server.engine.review import review, review_saved_model
    from tensorsession_server.engine.support import MISSING, REFUSED_OPS

    graph, manifest, folder = read_graph(model)
    if signature is not None and (fetches or manifest is None):
        raise click.UsageError("--signature is for a SavedModel that has signatures, and does not go with --fetch")
    try:
        if manifest is None or fetches:
            found = review(graph, fetches)
        else:
            found = review_saved_model(graph, manifest, folder, signature)
    except NotFound as error:
        raise click.UsageError(f"{'--fetch' if fetches else '--signature'}: {error.message}") from None
    can_run = not found.faults and not found.unsupported
    unsupported = sorted(found.unsupported.items())
    if as_json:
        ops = [
            {"op": op, "refused": op in REFUSED_OPS, "reason": REFUSED_OPS.get(op, MISSING), "nodes": nodes}
            for op, nodes in unsupported
        ]
        file_ops = [{"op": op, "nodes": nodes} for op, nodes in sorted(found.file_ops.items())]
        click.echo(
            json.dumps({"can_run": can_run, "faults": found.faults, "unsupported_ops": ops, "file_ops": file_ops})
        )
    else:
        click.echo(f"{click.format_filename(model)} {'can run' if can_run else 'cannot run:'}")
        for fault in found.faults[:_MAX_SHOWN_FAULTS]:
            click.echo(f"  fault: {fault}")
        if len(found.faults) > _MAX_SHOWN_FAULTS:
            click.echo(f"  and {len(found.faults) - _MAX_SHOWN_FAULTS} more faults, which --json lists")
        for op, nodes in unsupported:
            verdict = "refused" if op in REFUSED_OPS else "missing"
            click.echo(f"  {verdict}: {quote(op)[1:-1]} ({_where(nodes)}): {REFUSED_OPS.get(op, MISSING)}")
        for op, nodes in sorted(found.file_ops.items()):
            click.echo(f"  needs a server with --files-dir: {op} ({_where(nodes)})")
        if unsupported and not fetches and manifest is None:
            click.echo("Only a run that needs one of these ops fails. Name a run's outputs with --fetch to check it.")
    if not can_run:
        raise SystemExit(1)


def _where(nodes: list[str]) -> str:
    from tensorsession._protocol.text import quote

    return f"node {quote(nodes[0])}" + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
