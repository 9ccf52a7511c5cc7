"""The inputs and outputs of a model, the sizes of its calls, and the rules by which an engine takes them."""

from pydantic import Field

from enginetune.api.base import Record, fingerprint
from enginetune.api.figures import Latency, Speedup
from enginetune.api.spec import DimRange, InputValue


class TensorSpec(Record):
    """One input or output of the original model."""

    name: str
    dtype: str
    """The NumPy name, such as float32."""
    shape: list[int | str]
    """A size or a name for each axis. An input's dynamic axes all have names; "?" is an output's unknown axis."""
    batch_axis: int | None = None
    """The axis that counts independent rows. Absent for settings, and where rows are not independent."""

    @property
    def form(self) -> str:
        """The type and the shape, as in float32[batch, 3]."""
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Signature(Record):
    """The inputs and outputs of a model, and the sizes that its axes may take."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    batch_dim: str | None = None
    """The name of the batch axis, if it is dynamic and a probe showed that rows are independent."""
    fixed_batch: int = 1
    """The one batch size that works, if there is no batch_dim."""
    dims: dict[str, DimRange] = {}
    """The range of every named input axis other than batch_dim."""
    values: dict[str, InputValue] = {}
    """The inputs that the job fixed. A caller may leave them out."""
    data_dependent_shapes: bool = False
    """Whether the shape of an output can depend on the values of the inputs, not only on their shapes."""


def interface_of(signature: Signature) -> str:
    """Returns a key that is equal for engines with the same inputs and outputs, whatever their axes are called."""

    def form(spec: TensorSpec) -> object:
        return spec.dtype, [size if isinstance(size, int) else None for size in spec.shape], spec.batch_axis

    sides = ({spec.name: form(spec) for spec in specs} for specs in (signature.inputs, signature.outputs))
    return fingerprint(*sides, sorted(signature.values))


class Size(Record):
    """The size of a call."""

    rows: int
    dims: dict[str, int] = {}
    """Every dynamic axis other than the batch."""

    def __str__(self) -> str:
        dims = ", ".join(f"{axis}={size}" for axis, size in self.dims.items())
        return f"{self.rows} row{'' if self.rows == 1 else 's'}" + (f" of {dims}" if dims else "")

    def __hash__(self) -> int:
        return hash((self.rows, frozenset(self.dims.items())))


class Ragged(Record):
    """An axis on which each row has a length of its own, since no output shows what lies beyond a row's content."""

    axis: str
    mask: str
    """The input that tells content from padding: a mask of rows and columns, or the rows' lengths."""
    may_shift: bool = False
    """Whether a row that is padded on the left gives the same answer with that padding on its right."""


class CallRules(Record):
    """The rules for an engine's calls: what probes of the original model have shown, and the sizes kept ready."""

    variants: list[Size] | None = None
    """The sizes for which a GPU engine makes buffers and CUDA graphs at load. If this is absent, every call is padded
    to a full batch, and a new shape gets them in its first call."""
    padding: dict[str, dict[str, int]] = {}
    """The axes that may be padded at their end without changing an answer, with the value to pad each input with."""
    empty_values: dict[str, int] = Field(default={}, alias="blanks")
    """The value that means no content, for each mask and length. A call that starts with it is never padded."""
    ragged: Ragged | None = None
    """The axis whose padding may be trimmed or packed away without changing an answer."""
    index_limits: dict[str, int] = {}
    """The inputs that pick rows of a table, such as token ids, with the number of those rows."""
    state: dict[str, str] = {}
    """The inputs that `Engine.sequence` fills, each with the output that it takes from the call before."""


class SizeResult(Record):
    """The speed of an engine at one size of the traffic that it was tuned for."""

    size: Size
    share: float
    """The share of the calls that have this size."""
    latency_ms: Latency
    baseline_ms: Latency | None = None
    speedup: Speedup | None = None


class Parameter(Record):
    """A weight of an ONNX model, as a checkpoint or an adapter names it."""

    name: str
    weight: str
    """Its name in the ONNX model."""
    is_transposed: bool = False
    has_inputs_first: bool | None = None
    """Whether the ONNX weight has a row for each input of its layer. Absent unless one kind of layer reads it."""
