"""Random histories of one model's jobs and commands, in a folder and through the reconciler."""

import os
import random

import pytest

from enginetune.api.errors import BadInputError
from enginetune.catalog.files import is_whole, prefix_of
from enginetune.catalog.rules.succession import current_names
from tests.sites import Cluster, Folder, new_job

SEEDS = int(os.environ.get("HISTORY_SEEDS", "8"))
STEPS = ["tune"] * 4 + ["re-apply"] * 3 + ["expire", "restore", "promote", "roll back", "unpin", "prune", "prune"]


def play(site, chance):
    jobs, seen = [], set()

    def state():
        entries = site.catalog.list()
        return next((entry for entry in entries if entry.name in current_names(entries)), None), entries

    for step in chance.choices(STEPS, k=25):
        (before, entries), tuned = state(), len(site.tuned)
        expected = before
        if step == "tune" or not jobs:
            jobs.append(job := new_job(len(jobs), jobs, chance))
            site.apply(job)
            now, after = state()
            if now and now.spec.source.job == job.name:
                assert job.spec["promotion"] == "auto"
                assert not before or (now.spec.comparison.result, now.spec.comparison.against) == (
                    "passed",
                    before.name,
                )
                assert not before or (job.ms <= before.spec.latency_ms.p50 and not before.state.pinned)
                assert not before or not job.all_zero or before.spec.constant_outputs
                expected = now
                seen.add("took over" if before else "first")
            seen |= {entry.state.held for entry in after}
        elif step in ("re-apply", "expire", "restore"):
            chosen = chance.sample(jobs, len(jobs) if step == "restore" else 1)
            for job in chosen if step != "re-apply" else ():
                site.expire(job)
            if step == "restore":
                site.restore_engines(chance)
            for job in chosen if step != "expire" else ():
                site.apply(job)
            assert not set(site.tuned[tuned:]) & {entry.spec.source.job for entry in entries}
            seen |= {"tuned after a prune"} if site.tuned[tuned:] else set()
        elif step == "prune":
            assert site.catalog.prune(keep=chance.randrange(3), idle="0s")[1] == []
        elif step == "promote":
            expected = chance.choice(entries)
            site.catalog.promote(expected.name)
        elif step == "unpin" and before:
            site.catalog.promote("tiny", unpin=True)
        elif step == "roll back":
            try:
                expected = site.catalog.promote("tiny", rollback=True)
            except BadInputError:
                continue
            assert site.catalog.promote("tiny", rollback=True).name == expected.name
            assert expected.name in seen, "it has never been current"
            seen.add("rolled back")
        now, _ = state()
        assert (now and now.name) == (expected and expected.name), step
        assert not now or is_whole(site.store, prefix_of(now))
        seen.add(now and now.name)
    return seen


@pytest.mark.parametrize("site", [Folder, Cluster])
def test_what_is_current_changes_only_by_a_passed_check_or_a_command(site, tmp_path):
    seen = set()
    for seed in range(SEEDS):
        try:
            seen |= play(site(tmp_path / str(seed)), random.Random(seed))
        except AssertionError as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert {"took over", "rolled back", "tuned after a prune", "manual", "pinned", "superseded"} <= seen
