"""Limits, each set well above real use. docs/models.md lists them."""

MAX_DOWNLOAD_BYTES = 64 * 2**30
MAX_WEIGHT_BYTES = 64 * 2**30
MAX_SAMPLE_BYTES = 4 * 2**30
MAX_TENSOR_BYTES = 2 * 2**30
MAX_RUN_SECONDS = 300
