"""Writes the notes that tell a user how a model was prepared."""

from collections.abc import Iterator, Sequence

from enginetune.api.accuracy import AccuracyLimits
from enginetune.api.messages import spec_field
from enginetune.api.signature import Signature
from enginetune.api.spec import Goal, TuningJobSpec
from enginetune.model.inputs.axes import is_named_batch
from enginetune.model.inputs.flow import Flow
from enginetune.model.inputs.meaning import Kind
from enginetune.model.opset import OLDEST_KEPT
from enginetune.model.outputs import class_scores
from enginetune.model.prepared import ModelFacts, Purpose
from enginetune.model.reference.call_setup import CallSetup


def opset_notes(original: int, prepared: int) -> Iterator[str]:
    if prepared != original:
        yield f"The model has opset {original}, so a copy was converted to opset {prepared} and tuned."
    elif 0 < original < OLDEST_KEPT:
        yield f"The model keeps its old opset {original}: a converted copy failed, or gave other outputs."


def batch_notes(spec: TuningJobSpec, signature: Signature, setup: CallSetup) -> Iterator[str]:
    if setup.batching:
        if largest := setup.batching.largest:
            yield f"Batches are limited to {largest} rows: larger ones fail, or give other answers."
        return
    size = signature.fixed_batch
    ranged = next(
        (
            name
            for name, dim in setup.dims.items()
            if not dim.is_fixed and (name == setup.feed.batch or is_named_batch(name))
        ),
        None,
    )
    if ranged:
        dim, why = setup.dims[ranged], setup.why_pinned or spec_field("inputs.dims", ranged) + " gives it a range"
        note = (
            f"Calls of {dim.min} to {dim.max} rows run as they are given, and speed is measured at {size}: " + why + "."
        )
        note += " " + spec_field("inputs.dims", ranged) + " sets another range." if setup.why_pinned else ""
    elif setup.why_pinned:
        note = f"Tuned at batch {size} only: {setup.why_pinned}."
    elif name := next((name for name in spec.inputs.dims if is_named_batch(name)), None):
        note = (
            f"Tuned at batch {size} only: "
            + spec_field("inputs.dims", name)
            + " sets it. Remove that to search batch sizes."
        )
    else:
        note = f"Tuned at batch {size} only: the model has no dynamic batch axis. Export it with one to tune others."
    if others := [other for other in spec.search.batch_sizes or [] if other != size]:
        note += " Left out of " + spec_field("search.batchSizes") + f": {', '.join(map(str, others))}."
    elif spec.objective.goal is Goal.THROUGHPUT:
        note += " Throughput cannot gain from larger batches."
    yield note


def data_notes(setup: CallSetup) -> Iterator[str]:
    feed = setup.feed
    supplied = {*feed.values, *(feed.samples[0] if feed.samples else ())}
    if assumed := [
        name for name, meaning in feed.meanings.items() if meaning.kind is Kind.SETTING and name not in supplied
    ]:
        yield (
            f"Tuned and checked with {' and '.join(assumed)} set to 1. Give your own in "
            + spec_field("inputs.values")
            + "."
        )
    if not feed.samples:
        return
    if len(feed.pool(Purpose.HOLDOUT)) < 3:
        yield f"With only {len(feed.samples)} distinct samples, shifted copies serve as further ones. Give 12 or more."
    sampled = [spec for spec in feed.inputs if spec.name in feed.samples[0]]
    for spec in sampled if setup.batching else []:
        if feed.batch not in spec.shape and len({sample[spec.name].tobytes() for sample in feed.samples}) > 1:
            yield f"The input {spec.name} has no batch axis, so one sample's value of it serves a whole batch."
    if outside := sum(not setup.serves(sample) for sample in feed.samples):
        yield (
            f"{outside} of the {len(feed.samples)} samples are outside "
            + spec_field("inputs.dims")
            + ", and were checked only as copies that are cropped or repeated to fit."
        )


def axis_notes(setup: CallSetup, frozen: Sequence[str]) -> Iterator[str]:
    for name in setup.untied:
        yield (
            f"Axes of one name may differ, so one is now {name}. "
            + spec_field("inputs.dims", name)
            + " gives it its own range."
        )
    for name in frozen:
        yield (
            f"The input {name} is frozen at its default. To pass it in each call, set "
            + spec_field("inputs.values", name)
            + "."
        )


def limit_notes(limits: AccuracyLimits, signature: Signature) -> Iterator[str]:
    named = [name for name, own in limits.outputs.items() if own.min_top1_agreement is not None]
    others = [s.name for s in signature.outputs if s.name not in (*class_scores(signature.outputs), *named)]
    if limits.min_top1_agreement is not None and others:
        yield (
            spec_field("accuracy.minTop1Agreement")
            + f" is not applied to {', '.join(others[:8])}, which holds no scores of "
            "classes. Name an output in " + spec_field("accuracy.outputs") + " to apply it."
        )


def graph_notes(facts: ModelFacts, flow: Flow, varying: set[str], *, has_fixed_noise: bool) -> Iterator[str]:
    if foreign := [name for name in facts.operators if "::" in name]:
        yield f"The model uses operators outside the standard, which not every back end has: {', '.join(foreign[:8])}."
    if facts.precision != "fp32":
        yield f"The model is already in {facts.precision}, so engines are compared with it as it is."
    if node := next((node for node in flow.nodes if node.op_type == "If" and node.input[0] in varying), None):
        yield f"The data picks the branch of the node {node.name}. Only branches that the examples take are checked."
    if facts.unrepeatable_outputs:
        yield f"Two runs on the same input differ in {', '.join(facts.unrepeatable_outputs[:8])}. " + (
            "Those values are compared on a copy of each engine whose noise is fixed. No reduced precision is tried."
            if has_fixed_noise
            else "There, only rank, type and finiteness can be checked, so no reduced precision is tried."
        )
    elif facts.no_precision_risk:
        yield (
            f"The data cannot tell a right engine from a wrong one: {facts.no_precision_risk}. "
            "No reduced precision is tried. Give real inputs that vary in " + spec_field("inputs.samples") + "."
        )
