"""Real servers, in processes of their own."""

import contextlib
import json
import subprocess
import sys
import tempfile

COMMAND = [sys.executable, "-m", "tensorsession_server"]


class RunningServer:
    def __init__(self, *flags, listen="127.0.0.1:0", env=None, membership=None):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [*COMMAND, "shard" if membership else "serve", "--json", "--listen", listen, *map(str, flags)]
        pipes = {"stdin": subprocess.PIPE if membership else None, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, stderr=self._log, text=True, env=env, **pipes)
        if membership:
            self.tell(membership)
        line = self.process.stdout.readline()
        if not (membership and line):  # a shard goes on to answer the steps of a resize
            self.process.stdout.close()
        assert line, f"the server did not start: {self.log()}"
        self.announcement = json.loads(line)
        self.target = self.announcement["listening"]

    def tell(self, news):
        print(json.dumps(news), file=self.process.stdin, flush=True)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def kill(self):
        self.process.kill()
        self.process.wait()
        if self.process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()

    def stop(self):
        """Ends it as an operator would, and fails the test if it met a fault of its own on the way."""
        if self._log.closed:
            return
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.kill()
        log = self.log()
        self._log.close()
        assert "Traceback" not in log, log


def run_cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=100, **options)
