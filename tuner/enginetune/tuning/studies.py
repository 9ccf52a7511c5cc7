"""Finds the place of a target's study in the store, and any earlier study whose trials hold for it too."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from enginetune.api.base import fingerprint
from enginetune.api.figures import DeviceInfo
from enginetune.backends.registry import BASELINE
from enginetune.model.prepared import CALLS_FILE, INFO_FILE, ExampleKind, ModelInfo, Purpose, ShapePoint, examples_file
from enginetune.store import layout
from enginetune.store.journal import ObjectJournal
from enginetune.tuning.prepared_store import prepared_identity, prepared_keys
from enginetune.tuning.run import Run
from enginetune.tuning.search.study import check_study

# 0.2.0 named a study after the digests of all prepared files but these.
_NOT_IN_NAME = {
    examples_file(Path(), purpose, kind).name
    for purpose in Purpose
    for kind in (
        ExampleKind.EDGES,
        ExampleKind.BRANCHES,
        ExampleKind.FINITE,
        ExampleKind.NEIGHBOURS,
        ExampleKind.TRAFFIC,
        ExampleKind.SWEEP,
        ExampleKind.EXTREMES,
        ExampleKind.TIES,
    )
} | {CALLS_FILE}
_USUAL_EXAMPLES = examples_file(Path(), Purpose.SEARCH, ShapePoint.OPT).name


def study_prefix(run: Run, target: str, prepared: str, device: DeviceInfo, versions: Mapping[str, str]) -> str:
    """Returns a prefix that is named after all that a trial's figures depend on, which limits and lists are not."""
    spec = run.job.spec
    how = (spec.objective.goal, spec.objective.io, spec.refit and spec.refit.weights, spec.rerun)
    traffic = [spec.inputs.traffic] if spec.inputs.traffic else []
    return layout.STUDY.within(run.prefix, study=f"{target}-{fingerprint(prepared, device, versions, *how, *traffic)}")


def open_study(run: Run, target: str, prepared: str, device: DeviceInfo, versions: Mapping[str, str]) -> str:
    """Returns the prefix of the target's study.

    A new study starts with the trials of one that had fewer back ends, or that an earlier release named otherwise.
    """
    prefix, others = study_prefix(run, target, prepared, device, versions), [n for n in versions if n != BASELINE]
    subsets = [
        {name: version for name, version in versions.items() if name in (BASELINE, *names)}
        for count in range(len(others), -1, -1)
        for names in itertools.combinations(others, count)
    ]
    identities = itertools.chain([prepared], _released_identities(run))
    earlier = (study_prefix(run, target, identity, device, subset) for identity in identities for subset in subsets)
    ObjectJournal(run.store, prefix).start_from(earlier, functools.partial(check_study, run.store))
    return prefix


def _released_identities(run: Run) -> Iterator[str]:
    """Yields what 0.2.0 and 0.1.0 would have named this run's studies after. Both depend on prepared.json's bytes."""
    store, stored = run.store, run.store.sizes(run.prefix)
    found = filter(None, map(layout.PREPARED_FILE.parse, stored))
    folders = sorted(parts["key"] for parts in found if parts["path"] == INFO_FILE)
    if not folders or not any(map(layout.JOURNAL_ENTRY.parse, stored)):
        return
    keys = prepared_keys(run, prepared_identity(run))
    digests = {name: store.digest(key) for name, key in keys.items() if name not in _NOT_IN_NAME}
    info = store.get_readable(keys[INFO_FILE], ModelInfo)
    for identity in folders:
        folder = layout.PREPARED.within(run.prefix, key=identity)
        info_key = layout.PREPARED_FILE.within(folder, path=INFO_FILE)
        earlier = store.get_readable(info_key, ModelInfo)
        if not (info and earlier and _scope(earlier) == _scope(info)):
            continue
        if earlier.signature == info.signature:
            yield fingerprint(digests | {INFO_FILE: store.digest(info_key)})
        if store.digest(layout.PREPARED_FILE.within(folder, path=_USUAL_EXAMPLES)) == digests[_USUAL_EXAMPLES]:
            yield identity


def _scope(info: ModelInfo) -> object:
    """Returns what a study's trials were run on, without the smallest sizes.

    0.1.0 refused a text shorter than the shortest sample, but its trials hold for the wider range too.
    """
    dims = {name: dim if dim.is_fixed else dim.replace(min=0) for name, dim in info.signature.dims.items()}
    return info.digest, info.data, info.task, info.signature.replace(dims=dims)
