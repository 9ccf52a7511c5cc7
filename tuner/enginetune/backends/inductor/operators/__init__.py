"""The lowering of each operator to ATen. Importing a module of this package adds its operators to the table."""

from enginetune.backends.inductor.operators import (  # noqa: F401
    attention,
    elementwise,
    indexing,
    layout,
    norms,
    products,
    reductions,
    resampling,
    windows,
)
from enginetune.backends.inductor.operators.table import OPERATORS

__all__ = ["OPERATORS"]
