"""The tuning context, which every part of a search is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import Goal, TuningJobSpec
from enginetune.model.prepared import PreparedModel

_THROUGHPUT_BATCHES = (1, 8, 32)
_THROUGHPUT_CONCURRENCY = (1, 2, 4)


@dataclass(frozen=True)
class TuningContext:
    """The model, the job and the device of a search, and a folder that lasts as long as it does."""

    model: PreparedModel
    spec: TuningJobSpec
    device: DeviceInfo
    folder: Path
    report: Callable[[str], None] = lambda _: None
    """Shows how far a long build is."""

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The batch sizes that are searched, from the smallest up."""
        info = self.model.info
        if not info.signature.batch_dim:
            return (info.signature.fixed_batch,)  # Preparing the model has said why.
        usual: tuple[int, ...] = _THROUGHPUT_BATCHES if self.spec.objective.goal is Goal.THROUGHPUT else (1,)
        usual = (self.model.decoder.batch_size,) if self.model.decoder else usual
        return tuple(sorted({min(size, info.max_batch or size) for size in self.spec.asked_batch_sizes or usual}))

    @property
    def concurrency(self) -> tuple[int, ...]:
        """The numbers of calls in flight that are searched, from the smallest up."""
        usual = _THROUGHPUT_CONCURRENCY if self.spec.objective.goal is Goal.THROUGHPUT else (1,)
        fitting = [count for count in usual if count <= (self.device.cores or count)]
        return tuple(sorted(set(self.spec.search.concurrency or fitting)))

    @property
    def graphs(self) -> Path:
        """The cache of rewritten graphs, of which any can be made again."""
        return self.folder / "graphs"

    def shared(self, backend: str) -> Path:
        """A folder for caches. Files that a trial adds or deletes here reach all workers and later jobs on the same
        kind of device and version of the back end. Use it through `shared_cache`: changes in place do not travel."""
        return self.folder / "shared" / backend
