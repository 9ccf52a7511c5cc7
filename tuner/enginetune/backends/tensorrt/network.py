"""An ONNX file, parsed into a TensorRT network."""

from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from enginetune.api.errors import CandidateError, LackingNodesError
from enginetune.api.messages import spec_field
from enginetune.backends.tensorrt import library
from enginetune.backends.tensorrt.library import trt
from enginetune.backends.tensorrt.log import LOG, failure, plain
from enginetune.graph.ir.edit import subgraphs

_NAMED_AT_MOST = 3


class Network:
    """A parsed ONNX file, with the builder that it belongs to."""

    def __init__(self, path: Path) -> None:
        """Raises CandidateError if TensorRT cannot take the graph, and a LackingNodesError if nodes are the cause."""
        LOG.errors.clear()
        self.builder = new_builder()
        self.definition = library.create_network(self.builder)
        self._parser = trt.OnnxParser(self.definition, LOG)  # It owns the weights until the build has ended.
        if not self._parser.parse_from_file(str(path)):
            errors = [self._parser.get_error(index) for index in range(self._parser.num_errors)]
            if not errors:
                raise failure("read the model")
            message = f"TensorRT cannot take {_first_few(list(dict.fromkeys(map(self._describe, errors))), '; ')}"
            if names := {error.node_name() for error in errors if error.node_operator()}:
                raise LackingNodesError(message, _outermost(path, names))
            raise CandidateError(message)

    @property
    def inputs(self) -> list[trt.ITensor]:
        return [self.definition.get_input(index) for index in range(self.definition.num_inputs)]

    @property
    def plugin_libraries(self) -> list[str]:
        """The libraries of the plugins that the parser has used. A plan for later releases has to bring them along."""
        return list(self._parser.get_used_vc_plugin_libraries())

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


def new_builder() -> trt.Builder:
    try:
        return trt.Builder(LOG)
    except TypeError:  # How the bindings report that the library returned no builder.
        raise failure("start its builder") from None


def _outermost(path: Path, names: Collection[str]) -> list[str]:
    """Returns the main graph's nodes that have one of these names, or whose branches or body hold such a node."""
    return [
        str(node.name)
        for node in ir.load(path).graph
        if node.name in names or any(inner.name in names for body in subgraphs(node) for inner in body.all_nodes())
    ]


def _first_few(items: list[str], separator: str) -> str:
    rest = len(items) - _NAMED_AT_MOST
    return separator.join(items[:_NAMED_AT_MOST]) + (f"{separator}and {rest} more" if rest > 0 else "")


def name_in_model(name: str, outputs: Collection[str]) -> str:
    """Returns the model's name for an input. The parser puts two underscores before one that is an output too."""
    return name[2:] if name.startswith("__") and name[2:] in outputs else name
