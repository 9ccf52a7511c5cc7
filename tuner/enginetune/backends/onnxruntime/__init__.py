"""The ONNX Runtime back end, on its CUDA and CPU providers."""
