"""The TensorRT back end, for TensorRT 11, 10 and RTX.

`backend` and `options` import without TensorRT. The modules that import `library` are loaded on first use.
"""

PLAN_FILE = "model.plan"
ORIGINALS_FILE = "refittable.safetensors"
PROFILES_FILE = "profiles.json"
