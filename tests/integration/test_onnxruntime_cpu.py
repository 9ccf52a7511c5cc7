"""The back-end contract for ONNX Runtime on the CPU."""

from tests.backend_contract import BackendContract


class TestDefaults(BackendContract):
    pass


class TestPinned(BackendContract):
    options = {"pin_dimensions": "1", "intra_op_num_threads": "1", "graph_optimization_level": "basic"}
