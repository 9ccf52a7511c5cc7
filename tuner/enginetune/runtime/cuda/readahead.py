"""Decides which of a CUDA graph's memory to fetch into the GPU's cache, and when.

No runtime says where it keeps its weights. But an activation's address is given to at least two kernels, its writer and
its reader, and a weight's to one. A wrong guess costs time, and changes no result.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

MOST_SPANS = 64
# Shares of the cache. One group is read while the next arrives, and the activations need room too.
_GROUP = 1 / 32
_LARGEST = 1 / 4
# How many kernels before its first reader a group sets off.
_LEAD = 2


def schedule(kernels: Sequence[Mapping[int, int]], cache_bytes: int) -> list[tuple[int, list[range]]]:
    """Groups of spans to fetch, each with the index of the kernel that it follows.

    `kernels` has the addresses that each kernel is given, in order, and where the allocation around each one ends.
    """
    users = Counter(address for kernel in kernels for address in kernel)
    following = dict(pairwise(sorted(users)))
    groups: list[tuple[int, list[range]]] = []
    for index, kernel in enumerate(kernels[_LEAD:]):
        for address, end in sorted(kernel.items()):
            span = range(address, min(end, following.get(address, end)))
            # What is larger would push itself out of the cache, or is a table of which a few rows are read.
            if users[address] > 1 or len(span) > _LARGEST * cache_bytes:
                continue
            if not groups or _is_full(groups[-1][1], cache_bytes):
                groups.append((index, []))
            groups[-1][1].append(span)
    return groups


def _is_full(spans: list[range], cache_bytes: int) -> bool:
    return len(spans) == MOST_SPANS or sum(map(len, spans)) >= _GROUP * cache_bytes
