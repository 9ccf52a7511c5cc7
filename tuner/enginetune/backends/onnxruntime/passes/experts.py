"""Has each token run only the experts that it has chosen. A step on a CPU then reads only their weights."""

import numpy as np
import onnx_ir as ir

from enginetune.graph.ir.edit import CONTRIB, Editor, typed
from enginetune.graph.patterns.experts import match_experts
from enginetune.graph.stages import PassInput

# Its exponential is 0, and it keeps a softmax over no share at all a number.
_NO_SHARE = np.array(-1e4, np.float32)
# The kernel's SwiGLU is SiLU times the other half with these, and wants the halves' rows to alternate.
_GATE = {"activation_type": "swiglu", "activation_alpha": 1.0, "activation_beta": 0.0, "swiglu_fusion": 1}


def route_experts(graph: ir.Model, given: PassInput) -> int:
    editor, shapes, results = Editor(graph), given.shapes(graph), {}
    for node in editor.nodes("Gemm"):
        if not (found := match_experts(shapes, node)) or found.source.dtype != ir.DataType.FLOAT:
            continue
        count, _, width, outer = found.gate_and_up.shape
        first = editor.constant(found.gate_and_up.swapaxes(1, 2).reshape(count, 2 * width, outer), f"{node.name}/up")
        second = editor.constant(found.down.swapaxes(0, 1), f"{node.name}/down")
        # The kernel takes a softmax of its own, which turns logarithms into the shares over their sum.
        shares = editor.reshape(node, found.shares, [-1, count])
        scores = editor.add(node, "Max", editor.add(node, "Log", shares), editor.constant(_NO_SHARE, "no_share"))
        mean = editor.add(node, f"{CONTRIB}::MoE", found.source, scores, first, None, second, k=found.chosen, **_GATE)
        total = editor.add(node, "ReduceSum", shares, editor.integers([1]))
        results[node.outputs[0]] = editor.add(node, "Mul", typed(mean, found.source), total)
    editor.replace_all(results)
    return len(results)
