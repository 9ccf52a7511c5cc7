"""Cuts out the lookups in tables of positions, to find a limit at which the whole model is too costly to run."""

import onnx

from enginetune.model.inputs.flow import Flow

# Parts of the names of operators that cost much at a great length, their quantized and fused forms included.
_COSTLY = ("Attention", "Conv", "Einsum", "Gemm", "GRU", "If", "Loop", "LSTM", "MatMul", "RNN", "Scan")


def position_lookups(model: onnx.ModelProto, flow: Flow, tokens: list[str], above: int) -> tuple[onnx.ModelProto, int]:
    """Returns the nodes around the tables of more than `above` positions as a model, and the longest table's size.

    It ends before the first layer of weights, so it is cheap at any length. Where it fails, the whole model does too.
    """
    graph = model.graph
    varying, late = {value.name for value in graph.input}, set[str]()
    for node in graph.node:
        late.update(node.output if late.intersection(node.input) or any(x in node.op_type for x in _COSTLY) else ())
        varying.update(node.output if varying.intersection(node.input) else ())
    # RoBERTa counts the tokens that are no padding. Any other lookup by the tokens' values is one of words.
    words = flow.reach(tokens) - flow.reach(node.output[0] for node in graph.node if node.op_type == "CumSum")
    tables = {
        node.output[0]: size
        for node in graph.node
        if node.op_type in ("Gather", "Slice") and node.input[0] not in varying and node.input[1] not in words
        if node.output[0] in varying and node.output[0] not in late
        if (size := max((n for n in flow.shapes.get(node.input[0], ()) if isinstance(n, int)), default=0)) > above
    }
    ends = flow.reach(tables) - late
    needed, nodes = set(ends), list[onnx.NodeProto]()
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.insert(0, node)
    read = {name for node in nodes for name in node.input}
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name in ends - read]
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    part = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "positions", graph.input, outputs, weights),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        functions=model.functions,
    )
    return part, max(tables.values(), default=0)
