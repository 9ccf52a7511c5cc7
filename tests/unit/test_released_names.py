"""Stored records keep their fields, and commands their flags."""

import json

from tests import public_names
from tests.engines import FORMAT_1

RELEASED = {
    kind: {owner: set(names.split()) for owner, names in owners.items()}
    for kind, owners in json.loads((FORMAT_1 / "names.json").read_text()).items()
}


def test_records_keep_their_fields_and_require_no_new_one():
    today = public_names.record_fields()
    today["Standing"] = today["PromotionState"]
    today["Entry"].append("standing")  # An entry is not stored. Its state is, as Standing.
    for record, fields in RELEASED["fields"].items():
        assert {field.rstrip("!") for field in fields} <= {field.rstrip("!") for field in today[record]}, record
        assert {field for field in today[record] if field.endswith("!")} <= fields, record


def test_commands_keep_their_flags():
    today = public_names.flags()
    for command, flags in RELEASED["flags"].items():
        assert flags <= set(today[command]), command
