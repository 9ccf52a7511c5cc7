"""Which precisions and rewrites are worth trying for a model on a device. Reads the model's facts, not its file."""

from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import DeviceKind, Precision, TuningJobSpec
from enginetune.graph.recipe import (
    FAST_GELU,
    FUSE_TRANSFORMER,
    NARROW_IO,
    PACK_PROJECTIONS,
    PIN_DIMENSIONS,
    Offer,
    Option,
)
from enginetune.model.prepared import PreparedModel

_SWITCH = ("0", "1")


def offer(model: PreparedModel, spec: TuningJobSpec, device: DeviceInfo, *, portable: bool) -> Offer:
    facts, signature = model.info.facts, model.info.signature
    on_gpu = device.kind == DeviceKind.CUDA
    precisions, options = [Precision.FP32], []
    if on_gpu and not facts.no_precision_risk and not facts.unrepeatable_outputs:
        precisions.append(Precision.FP16)
        options.append(Option(NARROW_IO, _SWITCH, "1", frozenset({Precision.FP16})))
    if signature.batch_dim or any(dim.is_fixed for dim in signature.dims.values()):
        options.append(Option(PIN_DIMENSIONS, _SWITCH, "1"))
    if not portable and {"Softmax", "Attention"} & set(facts.operators):
        options.append(Option(FUSE_TRANSFORMER, _SWITCH, "1"))
        options.append(Option(PACK_PROJECTIONS, _SWITCH, "1", needs={FUSE_TRANSFORMER: "1"}))
        options.append(Option(FAST_GELU, _SWITCH, needs={FUSE_TRANSFORMER: "1"}))
    return Offer(tuple(precisions), tuple(options))
