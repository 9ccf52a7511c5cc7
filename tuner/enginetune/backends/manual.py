"""Writes the manual's page of options from their declarations: python -m enginetune.backends.manual FILE"""

import sys
from pathlib import Path

from enginetune.api.spec import Precision
from enginetune.backends.base import Backend
from enginetune.backends.options.option import Option
from enginetune.backends.registry import backend, backend_names

_INTRODUCTION = """\
<!-- Generated from the declarations of the options by `make docs`. Do not edit. -->
# Options

```yaml
search:
  options:
    onnxruntime:
      enable_cuda_graph: [1]            # narrows the search to this value
      cudnn_conv1d_pad_to_nc1d: [0, 1]  # adds an option that is not searched by default
      "*": [default]                    # keeps all the others at their defaults
```

On the command line that is `--option onnxruntime.enable_cuda_graph=1 --exact`. A switch also takes `true` and `false`,
and words may be in any case. An unknown name or value is refused before a device is taken. An option whose needs are
not met is ignored with a note, and one that depends on another is forced only together with it.

The stage says when an option acts: in a [rewrite of the graph](backends.md#rewrites), in the back end's build, when
its session is loaded, or in the engine's lanes around that.
"""


def page() -> str:
    return "\n".join([_INTRODUCTION, *(_section(backend(name)) for name in backend_names())])


def _section(runtime: Backend) -> str:
    precisions = [
        f"{support.precision}" + (f" ({', '.join(c.text for c in support.requires)})" if support.requires else "")
        for support in runtime.rewrites.precisions
    ]
    head = ["| Option | Stage | Effect | Takes | Default | Needs | Searched |", "|---" * 7 + "|"]
    rows = map(_row, runtime.options.values())
    return "\n".join([f"## {runtime.title}", "", f"Precisions: {'; '.join(precisions)}.", "", *head, *rows, ""])


def _row(option: Option) -> str:
    needs = [condition.text for condition in option.requires]
    needs += [" or ".join(p for p in Precision if p in option.precisions)] if option.precisions else []
    needs += [] if callable(option.needs) else [f"`{other.name}={value}`" for other, value in option.needs.items()]
    searched = "If named" if option.searched_with is None else "Yes"
    if option.searched_with:
        searched = f"With {', '.join(condition.text for condition in option.searched_with)}"
    cells = [f"`{option.name}`", option.stage, option.summary, option.takes.description, option.default]
    return f"| {' | '.join([*cells, ', '.join(needs), searched])} |"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
