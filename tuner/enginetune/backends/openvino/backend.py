"""OpenVINO as a back end. Whatever needs the library is imported on first use."""

from pathlib import Path

from enginetune.api.engine import EngineDescription
from enginetune.api.figures import DeviceInfo
from enginetune.api.spec import BackendName, DeviceKind, Precision
from enginetune.backends.base import (
    Backend,
    BuildRequest,
    HostSession,
    LoadRequest,
    Translation,
    other_answers_in_triton,
)
from enginetune.backends.openvino import options
from enginetune.backends.options.shared import TOKEN_BUDGET
from enginetune.graph.recipe import MODEL_FILE

_IN_TRITON = (options.HINT, options.STREAMS, options.THREADS)
_LAYOUTS = ("Expand", "Identity", "Reshape", "Transpose", "Unsqueeze")


class OpenVino(Backend):
    """OpenVINO's CPU plug-in. An engine holds the ONNX graph, which is compiled when it is loaded."""

    name = BackendName("openvino")
    title = "OpenVINO"
    devices = frozenset({DeviceKind.CPU})
    packages = ("openvino",)
    runtime_options = (*options.ALL, TOKEN_BUDGET)
    rewrites_at = "enginetune.backends.openvino.rewrites:REWRITES"
    builds_wide = True

    def version(self, device: DeviceInfo) -> str:
        from enginetune.backends.openvino.library import VERSION

        return VERSION

    def build(self, request: BuildRequest) -> Path:
        from enginetune.backends.openvino.build import build

        return build(request)

    def load_host(self, request: LoadRequest) -> HostSession:
        from enginetune.backends.openvino.session import OpenVinoSession

        return OpenVinoSession(request)

    def why_not_on(self, engine: EngineDescription, device: DeviceInfo) -> str | None:
        if engine.precision not in (Precision.BF16, Precision.FP16):
            return None
        from enginetune.backends.openvino.library import has_instructions_for

        if has_instructions_for(engine.precision):
            return None
        return f"computes in {engine.precision}, which {device.name} here lacks. Tune the model on this CPU."

    def check_graph_for_triton(self, folder: Path) -> None:
        import onnx

        from enginetune.model.loading.tidy import all_nodes

        model = onnx.load(folder / MODEL_FILE, load_external_data=False)
        operators = {node.op_type for node in all_nodes(model)}
        if "TopK" in operators:
            raise other_answers_in_triton("its TopK breaks ties in another order than ONNX says")
        given = {value.name for value in model.graph.input} - {weight.name for weight in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type in _LAYOUTS and node.input[0] in given:
                given.update(node.output)
            elif node.op_type == "MatMul" and node.input[1] in given and "Softmax" in operators:
                raise other_answers_in_triton("its attention to given keys can run with the kernel of another")

    def for_triton(self, engine: EngineDescription) -> Translation:
        if engine.precision is not Precision.BF16 or engine.kept_nodes:
            raise other_answers_in_triton("it lets OpenVINO compute every layer in bf16 wherever the CPU has that")
        result = Translation(model_filename=MODEL_FILE, parameters={"HINT_BF16": "YES"})
        for option in (option for option in options.ALL if option.is_set_in(engine.options)):
            if option in _IN_TRITON:
                result.parameters[option.name.upper()] = option.value_in(engine.options)
            else:
                result.cannot(option.name, option.value_in(engine.options))
        if engine.batch_size > 1:
            result.parameters["ENABLE_BATCH_PADDING"] = "YES"  # Or it fails every batch that is not full.
        return result
