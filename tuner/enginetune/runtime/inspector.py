"""The tuner's and the server's view of a loaded engine."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from enginetune.api.errors import OutsideDomainError
from enginetune.api.signature import Size
from enginetune.model.prepared import Arrays
from enginetune.runtime.engine import Engine


class Inspector:
    """Gives the tuner's checks and timings the parts of an engine that its users have no need of."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.shaper = engine._shaper

    @property
    def session(self) -> object:
        """The back end's own object in the first lane, for its optional capabilities."""
        return self._engine._lanes[0].sessions[0]

    @property
    def prompt_pieces(self) -> Sequence[int]:
        """The numbers of tokens for which a pipeline's decoder has CUDA graphs."""
        return self._engine._stepper.pieces if self._engine._stepper else ()

    def as_run(self, inputs: Mapping[str, Any]) -> list[Arrays]:
        """Returns the batches that a call becomes: split at the batch size, and each padded to its variant."""
        return self.shaper.as_run(*self._engine._check(inputs))

    def run_variant(self, variant: Size, inputs: Mapping[str, Any]) -> Arrays:
        """Runs a call on a variant that holds it, even if a smaller variant would do."""
        engine = self._engine
        arrays, _ = engine._checker.check(inputs)
        with engine._lane() as lane, suppress(OutsideDomainError):
            answer = self.shaper.run(lane, arrays, engine._outputs, (), variant)
            if not lane.saw_outside():
                return answer
        return engine.run(inputs)
