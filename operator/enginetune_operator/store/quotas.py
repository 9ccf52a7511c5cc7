"""Keeps each tenant of the bundled store within its quota, and all writers out of the disk's reserve.

Nothing is stored. A tenant's use is what a listing found, plus every write that was let through since. Only when that
reaches the quota is it counted again. Deleted bytes are limited too until the disk has them back, so a tenant that
keeps overwriting one object cannot fill the disk either.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from enginetune.api.units import format_bytes, to_bytes
from enginetune.store import layout
from enginetune.store.tenant import Tenant
from enginetune_operator.store.bucket import Bucket, Upload
from enginetune_operator.store.keeper import Keeper

SMALLEST_OBJECT_BYTES = 4096
"""An empty object takes room in the index too."""
_LEASE_BYTES = 64 * 2**20
_COMPACTION_WAIT_SECONDS = 30
# On a busy machine, SeaweedFS can take this long to count a deleted object as garbage.
_SETTLING_SECONDS = 30
_RECOUNT_SECONDS = 1
_RETRY_SECONDS = 15
_ROUNDS_BETWEEN_COUNTS = 5
_ROUNDS_TO_ABANDON = 30

log = logging.getLogger(__name__)


class FullError(Exception):
    """Says why there is no room for a write, and how to make some."""


class Budget(NamedTuple):
    """What a write is charged to. Leases have their own, since a full tenant's servers must go on renewing them."""

    tenant: Tenant | None
    """None stands for the store's own key, which has no quota."""
    is_for_leases: bool = False

    @classmethod
    def of_key(cls, key: str) -> "Budget":
        tenant = Tenant.of_key(key)
        return cls(tenant, tenant is not None and layout.LEASE.parse(key.removeprefix(f"{tenant.home}/")) is not None)


@dataclass
class _Ledger:
    """The bytes of one budget."""

    used: int = 0
    """What the last count found, and the writes that had not ended when it began."""
    doubtful: int = 0
    """The part of that which the count may have found as well, since it was written meanwhile."""
    deleted: int = 0
    """What counts have found gone since the last compaction."""
    writing: int = 0
    ended: int = 0
    """The sum of all writes that have ended. Its growth during a count is what that count may have missed."""
    counted_at: float = float("-inf")
    counting: asyncio.Lock = field(default_factory=asyncio.Lock)


class Quotas(Collector):
    """Admits the writes to the bundled store, and shows what each tenant uses."""

    def __init__(self, bucket: Bucket, keeper: Keeper, usual: str, by_namespace: Mapping[str, str]) -> None:
        self._bucket, self._keeper, self._usual, self._by_namespace = bucket, keeper, usual, by_namespace
        self._ledgers: defaultdict[Budget, _Ledger] = defaultdict(_Ledger)
        self._compaction: asyncio.Task[None] | None = None
        self._unchanged_since: dict[Upload, float] = {}
        self._deleted_at = float("-inf")

    def note_deletion(self) -> None:
        self._deleted_at = time.monotonic()

    def quota(self, budget: Budget) -> float:
        if not budget.tenant:
            return float("inf")
        if budget.is_for_leases:
            return _LEASE_BYTES
        text = self._by_namespace.get(budget.tenant.namespace, self._usual)
        return float(text.removesuffix("%")) / 100 * self._keeper.capacity if text.endswith("%") else to_bytes(text)

    @asynccontextmanager
    async def room_for(self, budget: Budget, size: int) -> AsyncIterator[None]:
        """Holds room for a write. Raises FullError if there is none, and TimeoutError while some is being made."""
        ledger, size = self._ledgers[budget], max(size, SMALLEST_OBJECT_BYTES)

        def exceeds_quota(more: float = 0) -> bool:
            return ledger.used + more + size > self.quota(budget)

        def is_wasteful() -> bool:
            """Compacting takes ten seconds for each volume, so nobody waits for it while there is plenty of room."""
            used, usable = self._keeper.usage()
            return exceeds_quota(ledger.deleted - min(self.quota(budget), max(0, usable - used) / 2))

        if budget.tenant and (ledger.counted_at < 0 or exceeds_quota() or is_wasteful()):
            await self._recount(budget, budget.tenant)
            while exceeds_quota() and not exceeds_quota(-ledger.doubtful):
                await self._recount(budget, budget.tenant)
        if not exceeds_quota() and (is_wasteful() or self._exceeds_disk(budget, size)):
            await asyncio.wait_for(asyncio.shield(self._compact()), _COMPACTION_WAIT_SECONDS)
        if budget.tenant and exceeds_quota():
            raise FullError(
                f"The namespace {budget.tenant.namespace} has used {format_bytes(ledger.used)} of its quota of "
                f"{format_bytes(self.quota(budget))}, and needs {format_bytes(size)} more. Delete what it no longer "
                "needs with `enginetune catalog prune`, or have an administrator raise store.bundled.quota."
            )
        if self._exceeds_disk(budget, size):
            if time.monotonic() - self._deleted_at < _SETTLING_SECONDS:
                raise TimeoutError
            raise FullError("Its disk is full. Run `enginetune catalog prune`, or enlarge its volume.")
        ledger.used += size
        ledger.writing += size
        try:
            yield
        finally:
            ledger.writing -= size
            ledger.ended += size

    async def tend(self, interval: float) -> None:
        """Compacts, counts, and ends abandoned uploads, for ever."""

        async def count() -> None:
            await self._bucket.make()
            await self._abort_abandoned(_ROUNDS_TO_ABANDON * interval)
            await self._count(None)

        await asyncio.gather(_repeat(count, _ROUNDS_BETWEEN_COUNTS * interval), _repeat(self._compact, interval))

    def collect(self) -> Iterator[Metric]:
        used, size = self._keeper.usage()
        yield GaugeMetricFamily("enginetune_store_used_bytes", "The space in use on the bundled store's disk.", used)
        yield GaugeMetricFamily("enginetune_store_size_bytes", "The space that it can use in all.", size)
        uses = GaugeMetricFamily("enginetune_store_tenant_used_bytes", "What a tenant has stored.", labels=["tenant"])
        quotas = GaugeMetricFamily("enginetune_store_tenant_quota_bytes", "What it may store.", labels=["tenant"])
        for budget, ledger in self._ledgers.items():
            if budget.tenant and ledger.used and not budget.is_for_leases:
                uses.add_metric([str(budget.tenant)], ledger.used)
                quotas.add_metric([str(budget.tenant)], self.quota(budget))
        yield from (uses, quotas)

    def _exceeds_disk(self, budget: Budget, size: int) -> bool:
        if budget.is_for_leases:
            return False
        used, usable = self._keeper.usage(size + sum(each.writing for each in self._ledgers.values()))
        return used > usable

    async def _recount(self, budget: Budget, tenant: Tenant) -> None:
        """Makes sure of a count that began after this call. Writes that wait together share one."""
        ledger, asked = self._ledgers[budget], time.monotonic()
        async with ledger.counting:
            if ledger.counted_at < asked:
                await asyncio.sleep(max(0, ledger.counted_at + _RECOUNT_SECONDS - asked))
                await self._count(tenant)

    async def _count(self, tenant: Tenant | None) -> None:
        """Counts what one tenant has stored, or all of them."""
        began, ended = time.monotonic(), {budget: ledger.ended for budget, ledger in self._ledgers.items()}
        found: Counter[Budget] = Counter()
        # The uploads come first, so that one that is finished in between is not missed.
        async for upload in self._bucket.uploads(lambda key: tenant in (None, Tenant.of_key(key))):
            found[Budget.of_key(upload.key)] += max(upload.size, SMALLEST_OBJECT_BYTES)
        for prefix in [f"{folder}/" for folder in tenant.folders] if tenant else [""]:
            async for key, size in self._bucket.sizes(prefix):
                found[Budget.of_key(key)] += max(size, SMALLEST_OBJECT_BYTES)
        for budget in {*found, *self._ledgers}:
            if tenant in (None, budget.tenant) and (ledger := self._ledgers[budget]).counted_at < began:
                ledger.doubtful = ledger.ended - ended.get(budget, 0)
                used = found[budget] + ledger.writing + ledger.doubtful
                ledger.deleted += max(0, ledger.used - used)
                ledger.used, ledger.counted_at = used, began

    def _compact(self) -> asyncio.Task[None]:
        """Returns the compaction that is under way, or starts one."""

        async def compact() -> None:
            before = [(ledger, ledger.deleted) for ledger in self._ledgers.values()]
            await self._keeper.compact()
            for ledger, deleted in before:
                ledger.deleted -= deleted

        if not self._compaction or self._compaction.done():
            self._compaction = asyncio.create_task(compact())
        return self._compaction

    async def _abort_abandoned(self, seconds: float) -> None:
        """Ends the uploads that have not grown for this long, as those of a pod that was killed."""
        now, earlier = time.monotonic(), self._unchanged_since
        self._unchanged_since = {each: earlier.get(each, now) async for each in self._bucket.uploads(lambda _: True)}
        for upload, since in self._unchanged_since.items():
            if now - since >= seconds:
                log.info("Ending the abandoned upload of %s (%s).", upload.key, format_bytes(upload.size))
                await self._bucket.abort(upload.key, upload.id)


async def _repeat(chore: Callable[[], Awaitable[None]], interval: float) -> None:
    """No failure of a chore may take the store down. They all fail while SeaweedFS starts."""
    while True:
        try:
            await chore()
            await asyncio.sleep(interval)
        except Exception as error:
            log.warning("The store could not be tidied: %r", error)
            await asyncio.sleep(min(interval, _RETRY_SECONDS))
