"""The server's limits. Each field is a flag of `tensorsession serve`, with dashes for its underscores."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

GIB = 1024**3
# Planning and running recurse by function, so Python's stack bounds the depth, whatever --max-nesting says.
DEEPEST_NESTING = 100


def machine_memory() -> int:
    """The bytes that this process may use: the tightest limit of its cgroups, or else the machine's memory."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int(Path(f"/sys/fs/cgroup/{controllers}{group}", name).read_text()))
    return min(limits)


def default_max_memory() -> int:
    return machine_memory() * 7 // 10


def _limit(default: float, unit: Literal["bytes", "count", "seconds"], meaning: str) -> Any:
    return field(default=default, metadata={"unit": unit, "help": meaning})


@dataclass(frozen=True)
class Limits:
    max_memory: int = _limit(0, "bytes", "Memory for tensors, runs and kept replies. 0: 70% of the cgroup's.")
    max_tenant_memory: int = _limit(0, "bytes", "The same for one tenant. 0: only the server's limit.")
    max_session_memory: int = _limit(0, "bytes", "The same for one session. 0: only the tenant's limit.")
    max_model_memory: int = _limit(0, "bytes", "Memory for one model's calls. 0: an eighth of the tenant's limit.")
    max_spill: int = _limit(0, "bytes", "Space in --spill-dir. 0: 90% of what its disk has free at the start.")
    max_sessions: int = _limit(10_000, "count", "Open sessions of one tenant.")
    max_waiters: int = _limit(100_000, "count", "Blocked operations of one tenant.")
    max_resources: int = _limit(1_000_000, "count", "Shared maps, variables, queues and tables of one tenant.")
    max_graph_nodes: int = _limit(1_000_000, "count", "Nodes in a session's graph, its functions included.")
    max_graph_size: int = _limit(2 * GIB, "bytes", "Size of a session's graph, its constants included.")
    max_strings: int = _limit(16_000_000, "count", "Strings in the tensors of one request.")
    max_batch_items: int = _limit(16_000_000, "count", "Items that one call puts or names.")
    max_rank: int = _limit(64, "count", "Dimensions of a tensor that a client sends; 64 at most.")
    max_nesting: int = _limit(
        64, "count", f"Depth of function calls and loops within each other; {DEEPEST_NESTING} at most."
    )
    max_message_size: int = _limit(GIB, "bytes", "One message. Tensors that the stream sends in chunks do not count.")
    max_run_time: float = _limit(0, "seconds", "Time for one run, waiting included. 0: no limit.")
    max_kept_replies: int = _limit(GIB // 4, "bytes", "Replies of one tenant that are kept for retries.")
    idle_session_timeout: float = _limit(24 * 3600, "seconds", "The lease of a session that states none.")
