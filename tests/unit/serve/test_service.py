"""Batching, health and following, on engines that fail when a test says so."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

import numpy as np
import pytest

from enginetune.api.domain import Domain
from enginetune.api.signature import CallRules, Signature, TensorSpec
from enginetune.serve.errors import Failure, RequestError
from enginetune.serve.follow import Follower
from enginetune.serve.served import ServedEngine
from enginetune.serve.service import Service
from enginetune.serve.source import ServerSettings
from enginetune.serve.tensors import Tensor
from tests.engines import record

X = TensorSpec(name="x", dtype="int64", shape=[2, "batch"], batch_axis=1)
ROWS = Signature(inputs=[X], outputs=[X], batch_dim="batch")
WHOLE = X.replace(shape=[2, 1], batch_axis=None)


class Doubler:
    batch_size, concurrency, rules = 4, 1, CallRules()

    def __init__(self, name, signature=ROWS, fails=False):
        self.record, self.signature, self.fails = record(name), signature, fails
        self.calls, self.is_open, self.domain = [], False, Domain.of(signature.dims)

    def run(self, inputs):
        if self.fails or not self.is_open:
            raise RuntimeError("the device is lost")
        self.calls.append(inputs["x"].shape[1])
        return {"x": 2 * inputs["x"]}

    warm_up = run


class Shelf:
    def __init__(self, engine):
        self.engine, self.loads = engine, 0

    def current(self):
        return self.engine.record.name

    @contextmanager
    def load(self, digest):
        engine, self.loads = self.engine, self.loads + 1
        engine.is_open = True
        try:
            yield engine
        finally:
            engine.is_open = False


@asynccontextmanager
async def running(shelf, **fields):
    settings = ServerSettings(**fields)
    service = Service(ServedEngine(shelf, shelf.current(), settings))
    follower = Follower(shelf, service, settings)
    try:
        yield service, follower
    finally:
        await follower.close()


async def ask(service, value):
    answer = await service.engine.infer([Tensor("x", "INT64", [2, 1], [value, -value])], [])
    np.testing.assert_array_equal(answer.outputs["x"], [[2 * value], [-2 * value]])
    return answer.engine


@pytest.mark.parametrize(
    ("signature", "batching", "calls"),
    [
        (ROWS, True, [4]),
        (ROWS, False, [1] * 4),
        (ROWS.replace(data_dependent_shapes=True), True, [1] * 4),
        (Signature(inputs=[WHOLE], outputs=[WHOLE]), True, [1] * 4),
    ],
    ids=["independent", "switched off", "shapes depend on values", "dependent"],
)
def test_requests_share_a_call_only_where_rows_are_independent(signature, batching, calls):
    async def scenario():
        async with running(Shelf(engine), batching=batching, batch_delay_seconds=60) as (service, _):
            engine.calls.clear()
            await asyncio.gather(*(ask(service, value) for value in range(4)))

    engine = Doubler("first", signature)
    asyncio.run(scenario())
    assert engine.calls == calls


def test_an_engine_that_fails_on_everything_is_not_live_until_it_works_again():
    async def scenario():
        async with running(Shelf(engine := Doubler("first"))) as (service, _):
            engine.fails = True
            with pytest.raises(RequestError, match="the device is lost") as failure:
                await ask(service, 1)
            assert (failure.value.failure, service.is_live, service.is_ready) == (Failure.INTERNAL, False, False)
            engine.fails = False
            await ask(service, 1)
            assert service.is_live

    asyncio.run(scenario())


def test_a_swap_warms_the_new_engine_and_lets_the_old_one_finish_its_queue():
    async def scenario():
        async with running(shelf, batch_delay_seconds=60) as (service, follower):
            waiting = asyncio.create_task(ask(service, 1))
            shelf.engine = second
            await follower.poll()
            assert (await waiting, first.is_open, second.calls) == ("first", False, [4, 1])
            assert service.engine.record.name == "second"

    shelf, second = Shelf(first := Doubler("first")), Doubler("second")
    asyncio.run(scenario())
    assert not second.is_open


def test_an_engine_that_fails_its_warm_up_is_closed_and_not_tried_at_every_poll():
    async def scenario():
        async with running(shelf, poll_seconds=60) as (service, follower):
            shelf.engine = bad = Doubler("bad", fails=True)
            for _ in range(3):
                await follower.poll()
            assert (await ask(service, 1), bad.is_open, shelf.loads) == ("first", False, 2)
            shelf.engine = Doubler("mended")
            await follower.poll()
            assert await ask(service, 1) == "mended"

    shelf = Shelf(Doubler("first"))
    asyncio.run(scenario())


def test_a_model_that_refuses_made_up_inputs_is_served_cold(caplog):
    async def scenario():
        async with running(Shelf(engine := Doubler("first", fails=True))) as (service, _):
            engine.fails = False
            return await ask(service, 1)

    assert asyncio.run(scenario()) == "first"
    assert "first is not warmed up" in caplog.text
