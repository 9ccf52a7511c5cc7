"""The inputs and outputs of a model, and the shapes that an engine for it serves."""

from enginetune.api.base import Record, fingerprint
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
