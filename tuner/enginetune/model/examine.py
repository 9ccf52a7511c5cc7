"""The steps of the prepare stage, in order."""

import shutil
from collections.abc import Callable, Collection
from pathlib import Path

import onnx

from enginetune.api.accuracy import Task
from enginetune.api.errors import BadInputError
from enginetune.api.pipeline import PipelineKind
from enginetune.api.signature import CallRules, Signature
from enginetune.api.spec import TuningJobSpec
from enginetune.model import notes
from enginetune.model.facts import graph_facts
from enginetune.model.generator.stage import GeneratorStage
from enginetune.model.inputs.declared import declared_inputs, tensor_spec
from enginetune.model.inputs.flow import Flow
from enginetune.model.interface import largest_batch, settle_signature, settle_state
from enginetune.model.loading.fetch import as_onnx, fetch_model
from enginetune.model.loading.tidy import standard_opset, tidy
from enginetune.model.loading.weights import gather_weights
from enginetune.model.noise import guard_dropouts, with_fixed_noise
from enginetune.model.opset import OLDEST_KEPT, OLDEST_RUN, converted, converted_if_faithful, is_older
from enginetune.model.outputs import check_output_names
from enginetune.model.pipeline.choice import Intent
from enginetune.model.pipeline.parts import NoPipelineError
from enginetune.model.pipeline.stage import Attached, attach_pipeline
from enginetune.model.prepared import (
    CALLS_FILE,
    FIXED_NOISE_FILE,
    INFO_FILE,
    MODEL_FILE,
    CallFacts,
    Example,
    ExampleKind,
    ModelInfo,
    PreparedModel,
    Purpose,
    ShapePoint,
    write_examples,
)
from enginetune.model.reference import call_probes
from enginetune.model.reference.call_setup import CallSetup, CallSetupFinder
from enginetune.model.reference.examples import is_slow, make_examples, why_uninformative
from enginetune.model.reference.extremes import Extremes, value_ranges
from enginetune.model.reference.further_examples import FurtherExamples, other_branches
from enginetune.model.reference.noise import fixed_reference, fresh_outputs
from enginetune.model.reference.sample_probe import SampleProbe
from enginetune.model.reference.served import served_domain, token_axes
from enginetune.model.reference.session import Reference
from enginetune.model.reference.sweep import sweep_sizes
from enginetune.model.sample_formats.preprocessor import Preprocessor
from enginetune.model.sample_formats.reading import SampleReader, Samples
from enginetune.model.sources import open_source
from enginetune.model.task import settle_task, task_examples
from enginetune.model.traffic import sampled_lengths, settle_traffic, traffic_examples


def examine_model(
    spec: TuningJobSpec,
    folder: Path,
    scratch: Path,
    begin: Callable[[str], None] = lambda _: None,
    pipeline_of: Path | None = None,
) -> PreparedModel:
    """Prepares the model into `folder`, in this process. Downloads go to `scratch`, and `begin` hears of each step.

    `pipeline_of` is the folder of an engine whose pipeline the model gets, in place of its own.
    """
    begin("fetching it, and exporting it if it is no ONNX file")
    path = folder / MODEL_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    file = fetch_model(open_source(spec.model.uri, "MODEL", scratch), spec.model.sha256)
    intent, without_loop = Intent.of(spec, file, scratch), list[str]()
    if decoding := intent.decoding(file):
        try:
            return GeneratorStage(spec, decoding, intent, file, folder, scratch, begin, examine_model).run()
        except NoPipelineError as error:
            without_loop.append(intent.given_up(error))
            shutil.rmtree(folder)
            path.parent.mkdir(parents=True)
    file = as_onnx(
        file,
        scratch,
        spec.inputs.dims,
        features=intent.wants_features,
        for_pipeline=intent.asked is not PipelineKind.NONE,
        for_refit=bool(spec.refit),
        image_size=intent.image_size,
    )
    dims = {axis: dim for axis, dim in spec.inputs.dims.items() if axis not in file.fixed_axes}
    spec = spec.replace(inputs=spec.inputs.replace(dims=dims))
    begin("loading it")
    model, digest = gather_weights(file, path.parent)
    file = file.with_limits_of(model)
    frozen = tidy(model, spec.inputs.values)
    guard_dropouts(model)
    original_opset = standard_opset(model)
    if is_older(model, OLDEST_KEPT if intent.wants_features else OLDEST_RUN):
        model = converted(model)
    pipeline = attach_pipeline(spec, intent, file, model, pipeline_of)
    spec = pipeline.spec
    check_output_names(spec.accuracy, [value.name for value in model.graph.output])
    reference = Reference(model, path, scratch)

    begin("reading the samples")
    samples = _read_samples(spec, model, path, pipeline, scratch)
    begin("finding the sizes and the batches that it takes")
    finder = CallSetupFinder(spec, model, reference, samples.found if samples else None)
    setup, flow = finder.find(), finder.flow
    file.check_sizes(setup.dims)
    usual = setup.sizes(ShapePoint.OPT)
    points = [point for point in ShapePoint if point is ShapePoint.OPT or setup.sizes(point) != usual]
    begin("computing the answers that engines are checked against")
    fresh = fresh_outputs(reference, setup.first.inputs, setup.unrepeatable) if setup.unrepeatable else []
    fixed = fixed_reference(reference, setup) if setup.unrepeatable else None
    reference, has_fixed_noise = fixed or reference, fixed is not None
    examples = {
        point: make_examples(reference, setup.feed, Purpose.SEARCH, point, setup.sizes(point), setup.first)
        for point in points
    }
    varying = [*(value.name for value in model.graph.input), *flow.random_values()]
    branches = {each: list(other_branches(reference, setup, flow, each)) for each in (Purpose.SEARCH, Purpose.HOLDOUT)}
    seen = examples | {ShapePoint.OPT: examples[ShapePoint.OPT] + branches[Purpose.SEARCH]}
    seen[ShapePoint.OPT] += [setup.first] * has_fixed_noise  # Other noise may give other shapes.
    signature = settle_signature(model, setup, seen, finder.shaping_node(varying) is not None)
    max_batch = largest_batch(signature, setup, examples[points[-1]][0], spec.asked_batch_sizes)
    checked = [example for point in points for example in examples[point]]
    for point in points:
        write_examples(folder, signature, Purpose.SEARCH, point, examples[point])
    slow = [point for point in points if is_slow(reference, setup.feed, setup.sizes(point), setup.first)]
    for purpose, point in [*((Purpose.HOLDOUT, point) for point in points), (Purpose.CALIBRATION, ShapePoint.OPT)]:
        # An end of the ranges is checked for its size, which the search cannot fit itself to as it can to values.
        # Made-up values calibrate no better for being new.
        is_spare = not setup.feed.samples if purpose is Purpose.CALIBRATION else point is not ShapePoint.OPT
        is_shared = point in slow and is_spare
        sizes = setup.sizes(point)
        made = (
            examples[point] if is_shared else make_examples(reference, setup.feed, purpose, point, sizes, setup.first)
        )
        write_examples(folder, signature, purpose, point, made)
        checked += [Example(each.inputs, {}) for each in made if purpose is Purpose.HOLDOUT]
    further = FurtherExamples(reference, setup, flow.hides_with_infinity())
    for purpose in (Purpose.SEARCH, Purpose.HOLDOUT):
        for kind, made in (further.of(purpose) | {ExampleKind.BRANCHES: branches[purpose]}).items():
            if made:
                write_examples(folder, signature, purpose, kind, made)
                checked += [Example(each.inputs, {}) for each in made if kind is ExampleKind.OWN_SIZES]
    begin("probing how its calls may be padded")
    quick = [group[0] for point, group in examples.items() if point not in slow] or [examples[points[0]][0]]
    calls = _write_calls(spec, reference, setup, signature, flow, quick, folder)
    begin("running it at sizes all over the ranges, and on extreme values")
    stated = _stated_length(setup, finder.given, intent.own)
    served = served_domain(reference, setup, flow, finder.given, stated, file.longest)
    sweep, swept = sweep_sizes(reference, setup, examples[points[-1]][0], served, calls.multiples or {})
    extremes = Extremes(reference, setup, flow, value_ranges(checked, signature.inputs))
    rungs, extreme = extremes.ladders(left_out={*calls.rules.index_limits, *calls.rules.state})
    for purpose, kind, made in (
        (Purpose.SEARCH, ExampleKind.SWEEP, swept),
        (Purpose.SEARCH, ExampleKind.TIES, extremes.ties()),
        (Purpose.HOLDOUT, ExampleKind.EXTREMES, extreme),
    ):
        if made:
            write_examples(folder, signature, purpose, kind, made)
    calls = calls.replace(
        served=served, sweep=sweep, values=dict(extremes.seen), rungs=rungs, fresh_outputs=fresh or None
    )
    (folder / CALLS_FILE).write_text(calls.to_json(), encoding="utf-8")
    pipeline_notes = pipeline.write(folder, signature, served, reference)
    begin("running the samples of the task")
    has_labels = bool(samples and samples.shows_labels and not pipeline.embeds)
    task, task_notes = _write_task(spec, has_labels, signature, further, folder)
    del reference, fixed, finder, further, extremes

    begin("saving it")
    if is_older(model, OLDEST_KEPT):
        model = converted_if_faithful(model, quick, path, scratch, has_fixed_noise=has_fixed_noise) or model
    path.write_bytes(model.SerializeToString())
    if has_fixed_noise and (copy := with_fixed_noise(model)):
        (folder / FIXED_NOISE_FILE).write_bytes(copy.SerializeToString())

    reached = flow.reach(name for name in varying if name not in spec.inputs.values)
    filled_elsewhere = {name for each in branches[Purpose.SEARCH] for name, out in each.outputs.items() if out.size}
    ignored = [
        name
        for name, output in setup.first.outputs.items()
        if not spec.accuracy.for_output(name).check
        or (not output.size and (name in filled_elsewhere or not signature.data_dependent_shapes))
    ]
    risk = why_uninformative(examples[ShapePoint.OPT], reached, ignored)
    if setup.unrepeatable:
        risk = f"the output {setup.unrepeatable[0]} differs between two runs on the same input"
    facts = graph_facts(model).replace(unrepeatable_outputs=setup.unrepeatable, no_precision_risk=risk)
    info = ModelInfo(
        name=file.name,
        version=file.version,
        digest=pipeline.digest_with(digest),
        signature=signature,
        facts=facts,
        data="samples" if setup.feed.samples else "synthetic",
        points=points,
        max_batch=max_batch,
        resized=(bool(setup.feed.samples) and not any(map(setup.serves, setup.feed.samples))) or None,
        task=task,
        notes=[
            *file.export_notes,
            *without_loop,
            *pipeline_notes,
            *notes.opset_notes(original_opset, facts.opset),
            *notes.batch_notes(spec, signature, setup),
            *notes.graph_notes(facts, flow, reached, has_fixed_noise=has_fixed_noise),
            *notes.data_notes(setup),
            *notes.axis_notes(setup, frozen),
            *notes.limit_notes(spec.accuracy, signature),
            *(samples.notes if samples else ()),
            *task_notes,
        ],
    )
    (folder / INFO_FILE).write_text(info.to_json(indent=1), encoding="utf-8")
    return PreparedModel(folder, info)


def _stated_length(setup: CallSetup, given: Collection[str], beside: Preprocessor) -> int | None:
    """Returns the longest text that the model's config allows, if some axis of tokens has no range from the job."""
    if token_axes(setup) <= set(given):
        return None
    try:
        config = beside.config
    except BadInputError:  # The login for one file need not reach those beside it.
        return None
    stated = config.get("max_position_embeddings", config.get("n_positions"))
    return stated if isinstance(stated, int) and stated > 0 else None


def _read_samples(
    spec: TuningJobSpec, model: onnx.ModelProto, path: Path, pipeline: Attached, scratch: Path
) -> Samples | None:
    if not (samples := spec.inputs.samples):
        return None
    own, preprocessor = pipeline.intent.own, pipeline.intent.preprocessor
    task = spec.accuracy.task
    reader = SampleReader(
        declared_inputs(model),
        spec.inputs.dims,
        preprocessor,
        SampleProbe(model, spec.inputs, path, scratch).runs,
        samples.columns or (),
        task.labels if task else None,
        wants_labels=task is not None,
        class_names={} if own is preprocessor else own.class_names,
        widths=[size for value in model.graph.output for size in tensor_spec(value).shape[-1:]],
        pipeline=pipeline.encoder,
    )
    return reader.read(open_source(samples.uri, "SAMPLES" if samples.secret_ref else "MODEL", scratch))


def _write_calls(
    spec: TuningJobSpec,
    reference: Reference,
    setup: CallSetup,
    signature: Signature,
    flow: Flow,
    ends: list[Example],
    folder: Path,
) -> CallFacts:
    state, traffic = (
        settle_state(spec.inputs.state or {}, signature),
        settle_traffic(spec.inputs.traffic, setup, signature),
    )
    try:
        for purpose in (Purpose.SEARCH, Purpose.HOLDOUT) if traffic else ():
            examples = traffic_examples(reference, setup, traffic, purpose)
            write_examples(folder, signature, purpose, ExampleKind.TRAFFIC, examples)
    except BadInputError:
        if spec.inputs.traffic:
            raise
        traffic = []  # A sample that is cut to the size of another need not be valid.
    limits = call_probes.index_limits(reference, setup, flow)
    padding = call_probes.paddable_axes(reference, setup, signature)
    ragged = None if state else call_probes.ragged_axis(reference, setup, signature, padding)
    return CallFacts(
        traffic=traffic,
        is_given=bool(spec.inputs.traffic),
        lengths=sampled_lengths(setup, ragged) if ragged and traffic and not spec.inputs.traffic else [],
        rules=CallRules(
            padding=padding,
            ragged=ragged,
            empty_values=call_probes.empty_values(setup),
            index_limits=limits,
            state=state,
        ),
        multiples=call_probes.multiples(reference, setup) or None,
        takes_ones=call_probes.takes_ones(reference, signature, ends, limits),
    )


def _write_task(
    spec: TuningJobSpec, has_labels: bool, signature: Signature, further: FurtherExamples, folder: Path
) -> tuple[Task | None, list[str]]:
    """Writes the task's examples, and returns it with notes. Labels without a task are scored by accuracy."""
    if not (spec.accuracy.task or has_labels):
        return None, []
    try:
        task = settle_task(spec.accuracy.task or Task(), signature, further)
        # Without a limit only the winner is scored.
        purposes = [Purpose.HOLDOUT] if task.max_drop is None else [Purpose.SEARCH, Purpose.HOLDOUT]
        for purpose in purposes:
            write_examples(folder, signature, purpose, ExampleKind.TASK, task_examples(task, further, purpose))
    except BadInputError as error:
        if spec.accuracy.task:
            raise
        return None, ["The samples' labels are not used. " + str(error)]
    return task.replace(max_drop=None if task.max_drop is None else 0.0), []
