"""minilm.py FILE: downloads all-MiniLM-L6-v2, unless the file is there."""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

if __name__ == "__main__":
    path = Path(sys.argv[1])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), partial)
        partial.replace(path)
