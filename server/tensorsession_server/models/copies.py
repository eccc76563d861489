"""Updates and stats, which cover the copies that the shards of a cluster have of a model.

An update has two phases, so that one which fails anywhere changes nothing. Each copy first loads the new version beside
its old one, and then all of them switch.
"""

from __future__ import annotations

import asyncio
import secrets
from typing import Any, NamedTuple

from msgspec.structs import replace

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.text import quote
from tensorsession.errors import Aborted, Error, Unavailable
from tensorsession.v1 import model_pb2 as pb
from tensorsession_server.models.copying import to_its_end
from tensorsession_server.models.library import Library
from tensorsession_server.models.model import Model
from tensorsession_server.models.version import Source, Version
from tensorsession_server.resources.containers import Containers

# How long a version waits for a shard that began an update and has not been heard of since.
_PREPARED_SECONDS = 600
_SUMS = "waiting_calls", "total_calls", "total_batches", "total_rows", "queue_seconds", "run_seconds", "restarts"


class _Prepared(NamedTuple):
    model: Model
    version: Version
    timer: asyncio.TimerHandle


def _identity(model: Model) -> str:
    """The same for its copies. A file's key is not, since each machine has its own file."""
    source = model.version.source
    return f"shared {model.shared_name}" if model.shared_name else f"name {source.name}" if source.name else source.key


class Copies:
    def __init__(self, library: Library, containers: Containers) -> None:
        self._library = library
        self._containers = containers
        # By the update's id, which is the number of its shard, a space and a random word.
        self._prepared: dict[str, _Prepared] = {}

    async def stats(self, model: Model, signature: str) -> m.ModelStats:
        """It leaves out the shards that are down."""
        others = [each for each in (await self._look(_identity(model))).values() if not isinstance(each, Error)]
        total = model.stats(signature)
        return replace(total, **{name: sum(getattr(each, name) for each in (total, *others)) for name in _SUMS})

    async def join(self, shared_name: str) -> Model | None:
        """The model of that name. If only other shards have it, this makes a copy of their latest version."""
        library, identity = self._library, f"shared {shared_name}"
        if (model := library.with_shared_name(shared_name)) is not None:
            return model
        found = {shard: each for shard, each in (await self._look(identity)).items() if not isinstance(each, Error)}
        if found:
            latest = max(found, key=lambda shard: found[shard].version)
            copy = await self._call(latest, m.ModelStep(pb.MODEL_ACTION_FETCH, identity))
            if copy.stats is not None:
                source = await library.source(copy.name, copy.content)
                if (model := library.with_shared_name(shared_name)) is None:
                    model = library.add(source, shared_name, copy.stats.version)
                    for each in copy.batching:
                        model.configure(each.signature, each.max_batch, each.max_delay)
                return model
        return library.with_shared_name(shared_name)

    async def update(self, model: Model, source: Source) -> int:
        """Returns the new version's number."""
        shard = self._containers.shard
        update = f"{shard.index if shard else 0} {secrets.token_hex(8)}"
        async with model.one_update_at_a_time:
            others: dict[int, Any] = {}
            step = m.ModelStep(pb.MODEL_ACTION_PREPARE, _identity(model), update, source.content, source.name or None)
            try:
                await self._prepare(update, model, source)
                others = await self._look(step.model)
                for index, outcome in others.items():
                    if isinstance(outcome, Error):
                        raise Unavailable(f"shard {index} may have the model too, but does not answer; nothing changed")
                await self._on_each(others, step, "nothing changed")
            except BaseException:
                self._end(update)
                for index in others:
                    assert shard is not None
                    shard.tell(index, m.ModelStep(pb.MODEL_ACTION_DISCARD, update=update), "")
                raise
            number: int = 1 + max([model.version.number, *(each.version for each in others.values())])
            self._end(update, number)
            step = m.ModelStep(pb.MODEL_ACTION_COMMIT, update=update, version=number)
            await to_its_end(self._on_each(others, step, "the other shards have the new version; update again"))
            return number

    async def serve(self, step: m.ModelStep, content: Array | None) -> m.ModelCopy:
        """What another shard asks of this one."""
        if step.action in (pb.MODEL_ACTION_COMMIT, pb.MODEL_ACTION_DISCARD):
            self._end(step.update, step.version if step.action == pb.MODEL_ACTION_COMMIT else 0)
            return m.ModelCopy()
        copies = [model for model in self._library if _identity(model) == step.model]
        if not copies:
            return m.ModelCopy()
        model = max(copies, key=lambda each: (each.version.number, each.created)).acquire()
        try:
            copy, source = m.ModelCopy(model.stats()), model.version.source
            if step.action == pb.MODEL_ACTION_PREPARE:
                await self._prepare(step.update, model, await self._library.source(step.name, content))
            elif step.action == pb.MODEL_ACTION_FETCH:
                copy.content, copy.name = source.content, source.name or None
                copy.batching = [m.ModelBatching(name, b.max_batch, b.max_delay) for name, b in model.batchers.items()]
            return copy
        finally:
            model.release()

    async def _prepare(self, update: str, model: Model, source: Source) -> None:
        for earlier in [name for name, each in self._prepared.items() if each.model is model]:
            if earlier.partition(" ")[0] != update.partition(" ")[0]:
                raise Aborted(f"an update of model {quote(model.label)} is under way on another shard; try again")
            self._end(earlier)  # its shard makes one at a time, and so has given that one up
        version = self._library.new_version(source)
        timer = asyncio.get_running_loop().call_later(_PREPARED_SECONDS, self._end, update)
        self._prepared[update] = _Prepared(model.acquire(), version.acquire(), timer)
        try:
            await model.admit(version)
        except BaseException:
            self._end(update)
            raise
        finally:
            version.release()

    def _end(self, update: str, number: int = 0) -> None:
        """With a number, the model takes the version."""
        if (prepared := self._prepared.pop(update, None)) is None:
            if number:
                raise Aborted("the new version was lost, by a restart or after a long wait; update again")
            return
        prepared.timer.cancel()
        if number:
            prepared.model.replace(prepared.version, number)
        prepared.version.release()
        prepared.model.release()

    async def _look(self, identity: str) -> dict[int, Any]:
        """The stats of each other shard that has a copy, and the error of each that did not answer."""
        if (shard := self._containers.shard) is None:
            return {}
        outcomes = await shard.ask_others(m.ModelStep(pb.MODEL_ACTION_UNSPECIFIED, identity))
        return {n: found for n, each in outcomes.items() if (found := each if isinstance(each, Error) else each.stats)}

    async def _call(self, index: int, step: m.ModelStep) -> Any:
        assert self._containers.shard is not None
        return await self._containers.shard.call(index, step)

    async def _on_each(self, shards: dict[int, Any], step: m.ModelStep, if_it_fails: str) -> None:
        """It drops from `shards` those that turn out to have no copy any more."""
        outcomes = await asyncio.gather(*(self._call(index, step) for index in shards), return_exceptions=True)
        for index, outcome in zip(list(shards), outcomes, strict=True):
            if isinstance(outcome, Error):
                raise type(outcome)(f"on shard {index}, {outcome.message} ({if_it_fails})", outcome.reason)
            if isinstance(outcome, BaseException):
                raise outcome
            if step.action == pb.MODEL_ACTION_PREPARE and outcome.stats is None:
                del shards[index]
