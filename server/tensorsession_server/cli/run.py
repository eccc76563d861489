"""`tensorsession run`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorsession_server.cli.options import TIME
from tensorsession_server.cli.remote import Remote, calls_server, report

if TYPE_CHECKING:
    from tensorsession._protocol.dtypes import Array, DType
    from tensorsession.v1.graph_pb2 import GraphDef

_OUTPUT = click.Path(dir_okay=False, readable=False, path_type=Path)


@click.command()
@click.argument("graph", type=click.Path(readable=False, path_type=Path))
@click.option("--fetch", "fetches", metavar="NAME", multiple=True, help="An output, such as y or y:1. Repeatable.")
@click.option("--feed", "feeds", metavar="NAME=VALUE", multiple=True, help="JSON, or a tensor's file. Repeatable.")
@click.option("--target", "targets", metavar="NAME", multiple=True, help="A node to run for its effect. Repeatable.")
@click.option("--init", "inits", metavar="NAME", multiple=True, help="A node to run first, by itself. Repeatable.")
@click.option("--signature", metavar="NAME", help="The signature of a SavedModel to call.  [default: serving_default]")
@click.option("--output", "-o", type=_OUTPUT, help="Write the outputs to this .npy, .npz or .safetensors file.")
@click.option("--timeline", type=_OUTPUT, help="Write the run's trace here, for Perfetto.")
@click.option("--timeout", type=TIME, help="End the run after this long.")
@calls_server
def run(
    remote: Remote,
    as_json: bool,
    graph: Path,
    fetches: tuple[str, ...],
    feeds: tuple[str, ...],
    targets: tuple[str, ...],
    inits: tuple[str, ...],
    signature: str | None,
    output: Path | None,
    timeline: Path | None,
    timeout: float | None,
) -> None:
    """Run a graph file once, in a new session.

    GRAPH is a GraphDef, a MetaGraphDef or a SavedModel: binary, text or JSON. A SavedModel's signature is called in
    this process, with its variables and assets, and needs no server.

    \b
      tensorsession run model.pb --feed x=batch.npy --fetch y -o y.npy
      tensorsession run sum.json --feed 'x=[1, 2.5]' --fetch total
      tensorsession run saved_model/ --feed images=batch.npy
    """
    import numpy as np

    from tensorsession._protocol.dtypes import FROM_WIRE
    from tensorsession_server.cli import saved_models
    from tensorsession_server.cli.graph_file import read_graph
    from tensorsession_server.cli.tensor_files import check_output, described, write_tensors
    from tensorsession_server.monitoring.names import printable

    if output is not None:
        check_output(output)
    file = read_graph(graph)
    names = [feed.partition("=")[0].strip() for feed in feeds]
    if signature is None and not (targets or inits):
        signature = saved_models.implied_signature(file, names, fetches)
    if signature is not None:
        if file.manifest is None or targets or inits or timeline:
            raise click.UsageError(
                "only a SavedModel has signatures, and a call of one takes no --target, --init or --timeline"
            )
        dtypes = {name: spec.dtype for name, spec in file.manifest.endpoint(signature).signature.inputs.items()}
        outputs = saved_models.call(
            file.folder, signature, dict(_feed(dtypes, feed) for feed in feeds), fetches, timeout
        )
    elif not (fetches or targets) or (output and not fetches):
        raise click.UsageError("say what to run, with --fetch or --target; --output needs --fetch")
    else:
        stated = {node.name: node.attr["dtype"].type for node in file.graph.node if "dtype" in node.attr}
        dtypes = {name: FROM_WIRE[number] for name, number in stated.items() if number in FROM_WIRE}
        fed = dict(_feed(dtypes, feed) for feed in feeds)
        outputs = _run_graph(remote, file.graph, fed, fetches, targets, inits, timeline, timeout)
    if output is not None:
        write_tensors(output, outputs)
    listed, lines = {name: described(array) for name, array in outputs.items()}, []
    for name, array in outputs.items():
        lines.append(f"{printable(name)}: {listed[name]['dtype']} {array.shape}")
        if output is None and as_json:
            listed[name]["values"] = _as_json(array.tolist())
        elif output is None:
            lines.append(np.array2string(array))
    report(as_json, {"outputs": listed}, "\n".join(lines) or "Done")


def _run_graph(
    remote: Remote,
    graph: GraphDef,
    fed: dict[str, Array],
    fetches: tuple[str, ...],
    targets: tuple[str, ...],
    inits: tuple[str, ...],
    timeline: Path | None,
    timeout: float | None,
) -> dict[str, Array]:
    import tensorsession as ts

    with remote.connect() as session:
        session.extend(graph)
        for init in inits:
            session.run([], fed, targets=[init], timeout=timeout)
        result = session.run(fetches, fed, targets=targets, trace=timeline is not None, timeout=timeout)
        arrays = [session.get(each) if isinstance(each, ts.Handle) else each for each in result.outputs]
    if timeline is not None:
        try:
            timeline.write_text(ts.RunMetadata.parse(result.metadata).timeline())
        except OSError as error:
            raise click.ClickException(f"cannot write {timeline}: {error.strerror}") from None
    return dict(zip(fetches, arrays, strict=True))


def _feed(dtypes: dict[str, DType], feed: str) -> tuple[str, Array]:
    from tensorsession._protocol.arrays import as_array
    from tensorsession.errors import InvalidArgument
    from tensorsession_server.cli.tensor_files import read_tensors

    name, equals, value = (part.strip() for part in feed.partition("="))
    if not (name and equals and value):
        raise click.UsageError(f"--feed {feed!r} must be NAME=VALUE, such as x=[1,2] or x=batch.npy")
    node_name = name.partition(":")[0]
    try:
        literal = json.loads(value)
    except (ValueError, RecursionError) as error:
        if value.startswith(("[", '"')):
            raise click.UsageError(f"the --feed for {name} is not JSON: {error}") from None
        tensors = read_tensors(Path(value).expanduser())
        found = [*tensors.values()] if len(tensors) == 1 else [tensors[n] for n in (name, node_name) if n in tensors]
        if not found:
            raise click.UsageError(f"{value} has {len(tensors)} tensors, and none has the name {name}") from None
        return name, found[0]
    # JSON does not tell 1 from 1.0, so the placeholder says which is meant.
    try:
        return name, as_array(literal, dtypes.get(name, dtypes.get(node_name)))
    except InvalidArgument as error:
        raise click.UsageError(f"the --feed for {name}: {error.message}") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_json(each) for each in value]
    if isinstance(value, complex):
        return _as_json([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # JSON has no NaN or Infinity, so they go as text.
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
