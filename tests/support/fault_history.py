"""What the producers and consumers of the fault test saw, and the judge of it.

An item is named by its producer and its serial number. A batch of a producer's, or a take, has three outcomes:
acknowledged, refused, or in doubt, if its process was killed while it waited to hear.
"""

import json
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class History:
    acknowledged: list = field(default_factory=list)
    maybe_put: list = field(default_factory=list)  # of batches, as are the next two
    committed: list = field(default_factory=list)
    maybe_committed: list = field(default_factory=list)
    damaged: list = field(default_factory=list)
    # The server's own counts at the end, which settle what is in doubt.
    total_put: int = 0
    total_popped: int = 0

    def read(self, path, takes_are_whole=True):
        """Adds one process's log, in which each "put" or "commit" is followed by its outcome.

        A take from a partitioned map is not whole: each shard commits its part, so each item is in doubt alone.
        """
        lines = path.read_text().split("\n")[:-1]  # a kill may have cut the last line short
        asked, doubtful = None, []
        for event, items in map(json.loads, lines):
            items = list(map(tuple, items))
            if event in ("put", "commit"):
                asked = event, items
            elif event == "damaged":
                self.damaged += items
            else:
                if event == "acknowledged" and asked[0] == "put":
                    self.acknowledged += asked[1]
                elif event == "acknowledged":
                    self.committed.append(asked[1])
                elif event == "in part":
                    doubtful.append(asked[1])
                asked = None
        if asked is not None:
            (self.maybe_put if asked[0] == "put" else doubtful).append(asked[1])
        self.maybe_committed += doubtful if takes_are_whole else [[item] for take in doubtful for item in take]

    def faults(self):
        """A line for each way in which the map broke its promise."""
        commits = Counter(item for take in self.committed for item in take)
        # A take is committed whole or not at all, so one that was in doubt failed if any of its items came again.
        silently = {item for take in self.maybe_committed if not any(map(commits.get, take)) for item in take}
        consumed = commits.keys() | silently
        arrived = [item for batch in self.maybe_put if consumed.intersection(batch) for item in batch]
        put = {*self.acknowledged, *arrived}
        found = {
            "lost": put - consumed,
            "repeated": {item for item, count in commits.items() if count > 1},
            "never put": consumed - put,
            "damaged": set(self.damaged),
        }
        faults = [f"{len(items)} {what}, such as {min(items)}" for what, items in found.items() if items]
        if not len(put) == self.total_put == self.total_popped:
            faults.append(f"{len(put)} were put, but the server counts {self.total_put} in and {self.total_popped} out")
        return faults
