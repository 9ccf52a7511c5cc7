"""Splits a candidate's options into those for the graph rewrites and the rest."""

from enginetune.api.spec import BackendName
from enginetune.backends.base import Candidate, Workbench
from enginetune.backends.registry import backend
from enginetune.graph.offer import offer
from enginetune.graph.recipe import Offer, Recipe


class Recipes:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._offers: dict[BackendName, Offer] = {}

    def offer(self, name: BackendName) -> Offer:
        """What the rewrites can do for this back end."""
        if name not in self._offers:
            bench = self._bench
            self._offers[name] = offer(bench.model, bench.spec, bench.device, portable=backend(name).portable)
        return self._offers[name]

    def of(self, candidate: Candidate) -> Recipe:
        names = {option.name for option in self.offer(candidate.backend).options}
        return Recipe(
            device=self._bench.device,
            portable=backend(candidate.backend).portable,
            precision=candidate.precision,
            batch_size=candidate.rows_per_run,
            options={name: value for name, value in candidate.options.items() if name in names},
            keep=candidate.keep,
        )
