"""What the operator decides about models. Each field is a flag of `tensorsession serve`."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tensorsession._protocol.text import quote
from tensorsession.errors import FailedPrecondition, InvalidArgument, NotFound
from tensorsession_server.models.messages import readable
from tensorsession_server.models.saved_model_file import FILE_NAMES, graph_file_in

CPU_PROVIDER = "CPUExecutionProvider"


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise FailedPrecondition(
            "ONNX models need ONNX Runtime where the server runs: pip install 'tensorsession[onnx]'", "MISSING_EXTRA"
        )


def worker_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "tensorsession_server.models.worker", *arguments]


def worker_environment() -> dict[str, str]:
    # Huge pages make weights quicker to read. NumPy computes nothing there, and so needs no threads.
    defaults = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    return {**defaults, **os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}


@dataclass(frozen=True)
class ModelSettings:
    model_dir: str | None = None
    model_provider: str = CPU_PROVIDER
    model_threads: int = 0
    no_client_models: bool = False
    max_model_queue: int = 4096

    @property
    def threads(self) -> int:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.model_threads or usable or 1

    @property
    def calls_at_once(self) -> int:
        """Of one ONNX model that has no max_batch."""
        return max(4, min(32, os.cpu_count() or 1))

    def check(self) -> None:
        """Refuses at the start what would fail every load."""
        if self.model_dir and not os.path.isdir(os.path.expanduser(self.model_dir)):
            raise FailedPrecondition(f"--model-dir {self.model_dir} is not a directory")
        if self.model_provider != CPU_PROVIDER:
            require_extra()
            command = worker_command("--try", self.model_provider)
            trial = subprocess.run(command, env=worker_environment(), capture_output=True, text=True)
            if trial.returncode:
                fault = trial.stderr.strip().rpartition("\n")[2] or f"ended its process with status {trial.returncode}"
                raise FailedPrecondition(f"--model-provider {self.model_provider}: {readable(fault)}")

    def require_client_models(self) -> None:
        if self.no_client_models:
            raise FailedPrecondition(
                "this server has --no-client-models; load one from its --model-dir, by name", "MODEL_REFUSED"
            )

    def find(self, name: str) -> Path:
        """The real path of an ONNX file, or of a SavedModel's folder. What lies outside is as if it did not exist."""
        if not self.model_dir:
            raise FailedPrecondition(
                "a model by name needs a server that was started with --model-dir; or send the model's bytes",
                "NO_MODEL_DIR",
            )
        if not name or "\0" in name or name.startswith("/") or ".." in name.split("/"):
            raise InvalidArgument(
                f"name {quote(name)} must be a path within --model-dir, with no '..' or leading '/'", "INVALID_NAME"
            )
        directory = Path(os.path.realpath(os.path.expanduser(self.model_dir)))
        path = Path(os.path.realpath(directory / name))
        if path.name in FILE_NAMES and path != directory and os.path.isfile(path):
            path = path.parent
        if not (path.is_relative_to(directory) and (os.path.isfile(path) or graph_file_in(path))):
            raise NotFound(
                f"--model-dir has no model {quote(name)}; name a file with its suffix, as in 'gpt2/model.onnx', or the "
                "folder that holds a saved_model.pb",
                "UNKNOWN_MODEL",
            )
        return path
