"""An ONNX file, parsed into a TensorRT network."""

from collections.abc import Collection
from pathlib import Path

from enginetune.api.errors import CandidateError
from enginetune.api.messages import spec_field
from enginetune.backends.tensorrt import library
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.log import LOG, failure, plain

_NAMED_AT_MOST = 3


class Network:
    """A parsed ONNX file, with the builder that it belongs to."""

    def __init__(self, path: Path) -> None:
        """Raises CandidateError, naming the nodes, if TensorRT cannot take the graph."""
        LOG.errors.clear()
        try:
            self.builder = trt.Builder(LOG)
        except TypeError:  # How the bindings report that the library returned no builder.
            raise failure("start its builder") from None
        self.definition = library.create_network(self.builder)
        self._parser = trt.OnnxParser(self.definition, LOG)  # It owns the weights until the build has ended.
        if not self._parser.parse_from_file(str(path)):
            problems = [self._describe(self._parser.get_error(index)) for index in range(self._parser.num_errors)]
            if not problems:
                raise failure("read the model")
            raise CandidateError(f"TensorRT cannot take {_first_few(list(dict.fromkeys(problems)), '; ')}")

    @property
    def inputs(self) -> list[trt.ITensor]:
        return [self.definition.get_input(index) for index in range(self.definition.num_inputs)]

    def mark_refittable(self, names: Collection[str]) -> None:
        if refused := [name for name in sorted(names) if not self.definition.mark_weights_refittable(name)]:
            raise CandidateError(
                f"TensorRT cannot refit {_first_few(refused, ', ')}: its parser keeps no weights of that name. "
                "Leave them out of " + spec_field("refit") + "."
            )

    def _describe(self, error: trt.ParserError) -> str:
        name, operator = error.node_name(), error.node_operator()
        if not operator:
            return f"the graph: {plain(error.desc())}"
        # For an operator that it lacks, the parser's own words are about a missing plugin.
        reason = plain(error.desc()) if self._parser.supports_operator(operator) else "it has no such operator"
        return f"node {name} ({operator}): {reason}"


def _first_few(items: list[str], separator: str) -> str:
    rest = len(items) - _NAMED_AT_MOST
    return separator.join(items[:_NAMED_AT_MOST]) + (f"{separator}and {rest} more" if rest > 0 else "")


def name_in_model(name: str, outputs: Collection[str]) -> str:
    """Returns the model's name for an input. The parser puts two underscores before one that is an output too."""
    return name[2:] if name.startswith("__") and name[2:] in outputs else name
