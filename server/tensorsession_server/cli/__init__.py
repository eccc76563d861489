"""The `tensorsession` command. Each subcommand imports its work when it runs, so that `--help` is quick."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from tensorsession_server.cli import check, cluster, demo, health, run, serve, shard, transfer, upkeep, watch


class _WaitedInVain(click.ClickException):
    exit_code = 3


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            error.ctx = None  # one line, without the usage
            raise
        except Exception as error:
            errors = sys.modules.get("tensorsession.errors")
            if errors is not None and isinstance(error, errors.Error):
                in_vain = isinstance(error, errors.DeadlineExceeded | errors.OutOfRange)
                raise (_WaitedInVain if in_vain else click.ClickException)(error.message) from None
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="tensorsession", prog_name="tensorsession")
def main() -> None:
    """A server that holds tensors, TensorArrays and staging maps, and runs graphs next to them.

    \b
      tensorsession serve --metrics-listen 8471    # with a status page on that port
      tensorsession put batch.npz --map rollouts
      tensorsession top

    Exit codes: 0 done; 1 failed; 2 a bad option or input file; 3 a timeout passed, or the map is closed and empty.
    """
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own lines would repeat our errors, in neither log format


for _command in (
    *(serve.serve, serve.embedded, health.health, check.check, demo.demo),
    *(cluster.cluster, shard.shard),
    *(watch.ls, watch.top, transfer.put, transfer.get, run.run),
    *(upkeep.clear, upkeep.snapshot, upkeep.completion),
):
    main.add_command(_command)
