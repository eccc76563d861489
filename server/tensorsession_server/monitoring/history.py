"""The last few minutes of each tenant's listing, for the status page's charts."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict, deque

from tensorsession_server.monitoring.listing import listing_of
from tensorsession_server.monitoring.readings import Sample, sample_of
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.tenant import Tenant

_INTERVAL_SECONDS = 2
_KEPT_SECONDS = 300
_ROWS_KEPT = 50
# With very many sessions or maps, samples come less often, so that they take at most this share of the loop's time.
_SHARE_OF_TIME = 0.005


class History:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._samples: defaultdict[Tenant, deque[Sample]] = defaultdict(deque)
        self._record()

    def of(self, tenant: Tenant) -> list[Sample]:
        return list(self._samples[tenant])

    def _record(self) -> None:
        started = time.thread_time()
        for tenant in self._host.tenants.values():
            samples = self._samples[tenant]
            samples.append(sample_of(listing_of(tenant, _ROWS_KEPT)))
            while samples[-1].time - samples[0].time > _KEPT_SECONDS:
                samples.popleft()
        interval = max(_INTERVAL_SECONDS, (time.thread_time() - started) / _SHARE_OF_TIME)
        asyncio.get_running_loop().call_later(interval, self._record)
