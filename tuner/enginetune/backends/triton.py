"""The record in which a back end describes an engine to the Triton export."""

from dataclasses import dataclass, field

USE_PYTHON = "With --backend python, Triton runs the engine itself, with every tuned setting."


@dataclass
class Translation:
    """An engine's tuned settings in Triton's words, and a warning for each that it has no words for."""

    parameters: dict[str, str] = field(default_factory=dict)
    provider: dict[str, str] = field(default_factory=dict)
    """The parameters of the execution accelerator `cuda`."""
    level: int | None = None
    """The level of graph optimization."""
    cuda_graphs: bool = False
    model_filename: str | None = None
    """The name of the model's file, if Triton would look for another."""
    weights_in_folder: bool = False
    """Whether a model with external weights is a folder that has the model's name."""
    takes_scalars: bool = False
    """Whether the back end lets one value stand for a tensor without axes, which Triton's protocol lacks."""
    server_flags: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def cannot(self, name: str, value: str, consequence: str | None = None) -> None:
        consequence = consequence or "It runs with the default, so the speed may differ"
        self.warnings.append(f"Triton cannot express {name}={value}. {consequence}.")
