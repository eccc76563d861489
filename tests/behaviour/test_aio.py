"""`tensorsession.aio`."""

import asyncio
import contextlib
import inspect

import numpy as np
import pytest

import tensorsession as ts


@pytest.mark.parametrize("name", ["Session", "StagingMap", "TensorArray"])
def test_it_has_the_same_calls(name):
    def calls(kind):
        members = inspect.getmembers(kind, inspect.isfunction)
        return {name: list(inspect.signature(member).parameters) for name, member in members if name[0] != "_"}

    blocking = calls(getattr(ts, name))
    blocking.pop("submit", None)  # asyncio has tasks for that
    assert calls(getattr(ts.aio, name)) == blocking


def test_the_calls_work_awaited(server, transport):
    async def main():
        async with ts.aio.connect(server.target, transport=transport) as session:
            x = ts.placeholder("float64")
            async with await session.put(np.full(2**20, 2.0)) as weights:
                (kept,) = (await session.run([ts.keep(x * weights)], {x: 4})).outputs
            assert (await session.get(kept) == 8).all()
            await session.delete_session_tensor(kept)

            async with await session.tensor_array("int64", dynamic_size=True) as steps:
                await asyncio.gather(*(steps.write(step, step) for step in range(50)))
                assert (await steps.stack()).tolist() == list(range(50))

            staging = await session.staging_map(capacity=2)
            puts = asyncio.gather(*(staging.put(key, {"v": key}) for key in range(6)))
            async with staging.take(count=2) as items:
                seen = [key for key, _ in items]
            async with contextlib.aclosing(staging.items()) as rest:
                async for _, item in rest:
                    seen.append(int(item["v"]))
                    if len(seen) == 5:
                        break
            await puts
            seen.append((await staging.pop())[0])
            assert (sorted(seen), (await session.stats()).held_bytes) == (list(range(6)), 0)

    asyncio.run(main())


def test_cancelling_a_task_cancels_its_wait_or_gives_back_its_items(server, transport):
    async def until(session, condition):
        while not condition(await session.stats()):
            await asyncio.sleep(0.005)

    async def hold(staging):
        async with staging.take():
            await asyncio.Event().wait()

    async def main():
        session = await ts.aio.connect(server.target, transport=transport)
        staging = await session.staging_map(shared_name="jobs")
        popping = asyncio.create_task(staging.pop())
        await until(session, lambda stats: stats.waiters == 1)
        popping.cancel()
        await until(session, lambda stats: stats.waiters == 0)

        await staging.put(1, 1)
        holding = asyncio.create_task(hold(staging))
        await until(session, lambda stats: stats.maps[0].taken == 1)
        holding.cancel()
        assert await staging.pop(timeout=30) == (1, 1)
        await session.close()

    asyncio.run(main())
