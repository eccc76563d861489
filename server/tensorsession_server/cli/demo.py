"""`tensorsession demo`."""

from __future__ import annotations

from pathlib import Path

import click

from tensorsession_server.cli.options import ADDRESS


@click.command()
@click.argument("data", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--server", type=ADDRESS, help="Use this server, and start none.")
@click.option("--producers", type=click.IntRange(1, 64), default=2, show_default=True, help="Processes that stage.")
@click.option("--epochs", type=click.IntRange(min=1), default=20, show_default=True, help="Passes over the data.")
def demo(data: Path | None, server: object, producers: int, epochs: int) -> None:
    """Train a classifier on batches that other processes stage.

    DATA is an .npz file with an array x of examples and an array y of their labels. Without it, the data is
    scikit-learn's copy of the UCI handwritten digits.
    """
    from tensorsession_server.cli.demo_data import load_data
    from tensorsession_server.cli.demo_training import run_demo

    run_demo(load_data(data), None if server is None else str(server), producers, epochs)
