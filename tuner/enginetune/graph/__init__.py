"""Graph rewrites that the back ends share: pinning, folding, fusions and precisions."""
