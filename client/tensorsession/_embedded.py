"""The private server of `ts.connect()`."""

from __future__ import annotations

import json
import subprocess

from tensorsession._protocol.address import Address
from tensorsession._transport.processes import python_command
from tensorsession.errors import Unavailable

_STOP_SECONDS = 5


class EmbeddedServer:
    """A child process that ends when its standard input does, which is at the latest when this process dies."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            python_command("from tensorsession_server.cli import main; main()", "embedded"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that Ctrl-C ends a call, and not the server
        )
        assert self._process.stdout is not None
        try:
            with self._process.stdout as output:
                line = output.readline()
            if not line:
                raise Unavailable("the embedded server did not start; it has written why to standard error")
            self.address = Address.parse(json.loads(line)["listening"])
        except BaseException:
            self.stop()
            raise

    def disown(self) -> None:
        """Closes this process's end of the pipe. A forked child must, or it would keep the server alive."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def stop(self) -> None:
        self.disown()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
