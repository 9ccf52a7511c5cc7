"""Works out on the host what a decoder's program needs to know of its caches. Importing this needs the gpu extra."""

import base64
import contextlib
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnxruntime

from enginetune.api.signature import Signature
from enginetune.backends.caches import BIAS_COLUMNS, TABLE, CachePlan, size_input
from enginetune.device.cuda import Buffer, Stream
from enginetune.model.prepared import Array, Arrays
from enginetune.runtime.cuda.caches import Caches
from enginetune.runtime.cuda.transfer import upload

_Results: TypeAlias = tuple[Arrays, dict[str, list[int]]]
"""The prelude's outputs, and for each row of each bias the number of keys that it leaves alone."""


class Prelude:
    """Runs a plan's prelude, and makes the table of a call. It is for one lane."""

    def __init__(self, plan: CachePlan, signature: Signature) -> None:
        self._plan, self._rows_axis = plan, signature.batch_dim or ""
        self._session, self._outputs, wanted = None, list[str](), set[str]()
        if plan.prelude:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.enable_mem_pattern = 1, False
            options.log_severity_level = 4  # What fails is raised.
            self._session = onnxruntime.InferenceSession(
                base64.b64decode(plan.prelude), options, ["CPUExecutionProvider"]
            )
            self._outputs = [each.name for each in self._session.get_outputs()]
            wanted = {each.name for each in self._session.get_inputs()}
        # The prelude computes in fp32 where the model has 16 bits.
        self.reads: Mapping[str, Any] = {
            spec.name: np.float32 if spec.dtype.endswith("float16") else spec.dtype
            for spec in signature.inputs
            if spec.name in wanted
        }
        self._sizes = {
            axis: size_input(axis) for axis in (*signature.dims, self._rows_axis) if size_input(axis) in wanted
        }
        self._axes = {spec.name: spec.shape for spec in signature.inputs}
        self._given: Arrays = {}
        self._counting: set[str] = set()
        self._ahead: tuple[object, _Results] = None, ({}, {})
        self._buffers: dict[str, Buffer] = {}

    def inputs_for(self, call: Arrays, sizes: Mapping[str, int], caches: Sequence[Caches], stream: Stream) -> Arrays:
        """Returns the program's inputs that are not the model's, and queues the copies of the biases."""
        plan, (results, unbiased) = self._plan, self._results(call, sizes)
        table = [[n for each in caches for n in _entry(each, row)] for row in range(len(caches[0].rows))]
        tokens = plan.new_tokens(sizes)
        for name, group in plan.biases.items():
            bias, own = results.pop(name), caches[group]
            rows, heads, queries, keys = bias.shape
            if rows not in (1, len(table)) or queries not in (1, tokens) or keys != own.length + tokens * (not group):
                raise ValueError(f"its mask has the shape {list(bias.shape)}, which does not fit its cache")
            counts = (row.count + keys - own.length for row in own.rows)
            if all(
                map(operator.le, counts, itertools.cycle(unbiased[name]))
            ):  # It hides only padding, as in most steps.
                for line in table:
                    line += [0] * BIAS_COLUMNS
                continue
            address = self._placed(name, bias, stream)
            for number, (line, row) in enumerate(zip(table, own.rows, strict=True)):
                start = number * heads * queries * keys * (rows > 1) + (0 if group else own.length - row.count)
                line += [address + bias.itemsize * start, queries * keys * (heads > 1), keys * (queries > 1)]
        for name, array in results.items():
            if array.shape != tuple(sizes[n] if isinstance(n, str) else n for n in plan.shapes[name]):
                raise ValueError(f"{name} has the shape {list(array.shape)}, which does not fit its tokens")
        return results | {TABLE: np.array(table, np.int64)}

    def anticipate(self, sizes: Mapping[str, int]) -> None:
        """Runs the prelude for the step that usually follows the last call. Only a call with those inputs uses it."""
        plan, feeds = self._plan, {}
        count = plan.new_tokens(sizes)
        following = {**sizes, plan.past: sizes[plan.past] + count, str(plan.tokens): 1}
        following |= dict.fromkeys(plan.totals, following[plan.past] + 1)
        with contextlib.suppress(Exception):  # The next call may be none that the model takes.
            for name, array in self._given.items():
                # A mask gets its last column again, and positions count on.
                for place, axis in enumerate(self._axes[name]):
                    if axis in plan.totals:
                        array = np.concatenate([array, np.take(array, [-1], place)], place)
                    elif axis == plan.tokens and count > 1:
                        array = np.take(array, [-1], place)
                feeds[name] = array + (name in self._counting)
            self._ahead = self._key(feeds, following), self._run(feeds, following)

    def _results(self, call: Arrays, sizes: Mapping[str, int]) -> _Results:
        given = {name: np.array(call[name], dtype) for name, dtype in self.reads.items()}
        (key, results), before, self._ahead, self._given = self._ahead, self._given, (None, ({}, {})), given
        if key == self._key(given, sizes):
            return results
        self._counting = {name for name, array in before.items() if np.array_equal(array + 1, given[name])}
        return self._run(given, sizes)

    def _key(self, given: Arrays, sizes: Mapping[str, int]) -> object:
        return [sizes[axis] for axis in self._sizes], [(array.shape, array.tobytes()) for array in given.values()]

    def _run(self, given: Arrays, sizes: Mapping[str, int]) -> _Results:
        if not self._session:
            return {}, {}
        feeds = given | {name: np.array([sizes[axis]]) for axis, name in self._sizes.items()}
        results = dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))
        return results, {name: _unbiased_keys(results[name], group) for name, group in self._plan.biases.items()}

    def _placed(self, name: str, bias: Array, stream: Stream) -> int:
        """Returns the address of a bias on the GPU."""
        if (buffer := self._buffers.get(name)) is None or buffer.size < bias.nbytes:
            buffer = self._buffers[name] = Buffer(max(2 * bias.nbytes, 1 << 20))
        upload(bias, buffer.tensor(bias.shape, bias.dtype), stream)
        return buffer.pointer


def _unbiased_keys(bias: Array, group: int) -> list[int]:
    """Counts each row's keys that get no bias, from the end that has no padding up to the first that gets one."""
    is_biased = np.ones((len(bias), bias.shape[3] + 1), bool)
    is_biased[:, :-1] = (bias != 0).any((1, 2))[:, :: 1 if group else -1]
    return list(is_biased.argmax(1).tolist())


def _entry(caches: Caches, row: int) -> tuple[int, int]:
    return caches.rows[row].block.memory.pointer, caches.rows[row].count
