"""The rules of the catalog, as pure functions. The operator imports them too, so they need no ONNX or NumPy."""
