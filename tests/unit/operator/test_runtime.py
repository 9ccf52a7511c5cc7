"""The parts around the reconciler that need no cluster."""

import asyncio
import time

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from enginetune_operator.kube.client import ApiError
from enginetune_operator.kube.controller import Controller, Key, WorkQueue
from enginetune_operator.kube.health import Health

OLD, OLDER, NEW = (Key("team", name) for name in ("old", "older", "new"))


def test_urgent_keys_go_first_and_repeats_collapse():
    async def drain():
        queue, taken = WorkQueue(), []
        for key in (OLDER, OLD, OLDER):
            queue.add(key)
        queue.add(NEW, urgent=True)
        queue.add(NEW)
        for index in range(4):
            if index == 3:
                queue.add_later(OLD, 0.01)
            async with asyncio.timeout(30), queue.take() as key:
                taken.append(key)
        return taken

    assert asyncio.run(drain()) == [NEW, OLDER, OLD, OLD]


def test_a_key_is_with_one_worker_at_a_time_and_is_not_lost_meanwhile():
    async def scenario():
        queue = WorkQueue()
        queue.add(OLD)
        async with queue.take():
            queue.add(OLD, urgent=True)
            queue.add(NEW)
            async with queue.take() as meanwhile:
                pass
        async with queue.take() as afterwards:
            return meanwhile, afterwards

    assert asyncio.run(scenario()) == (NEW, OLD)


def test_health_follows_the_watches():
    busy = {}
    health = Health(["/pods", "/jobs"], busy)

    async def watch(**statuses):
        async def answer(request):
            return web.Response(status=statuses[request.match_info["plural"]])

        app = web.Application()
        app.router.add_get("/{plural}", answer)
        async with (
            Server(app, host="127.0.0.1") as server,
            aiohttp.ClientSession(trace_configs=[health.trace()]) as http,
        ):
            for plural in statuses:
                (await http.get(server.make_url(f"/{plural}?watch=true"))).release()

    asyncio.run(watch(pods=200, jobs=403))
    assert health.faults(time.monotonic()) == ["no watch on /jobs"]
    asyncio.run(watch(jobs=200))
    assert health.faults(time.monotonic()) == []
    busy[OLD] = time.monotonic()
    assert health.faults(time.monotonic() + 3600) == ["no watch on /pods", "no watch on /jobs", "stuck on team/old"]


def test_a_controller_retries_a_failing_key_without_holding_up_the_others():
    async def scenario():
        calls, done = [], asyncio.Event()

        async def reconcile(key):
            calls.append(key)
            if key == OLD and calls.count(OLD) < 3:
                raise ApiError(500, "down") if calls.count(OLD) == 1 else ValueError
            if key == OLD:
                done.set()

        controller = Controller("Thing", reconcile)
        running = asyncio.create_task(controller.run())
        for key in (OLD, NEW):
            controller.queue.add(key)
        await asyncio.wait_for(done.wait(), 30)
        running.cancel()
        return calls, controller.busy_since

    assert asyncio.run(scenario()) == ([OLD, NEW, OLD, OLD], {})
