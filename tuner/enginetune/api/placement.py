"""Where and how the pods of a job run. Ignored on a single machine."""

from enginetune.api.base import Record


class Placement(Record):
    """Scheduling settings of a target's pods."""

    node_selector: dict[str, str] | None = None
    """Labels that a node must have, such as nvidia.com/gpu.product."""


class Lifecycle(Record):
    """The fields of a spec that steer a job in a cluster without changing what is tuned."""

    suspend: bool = False
    """Stop the pods and free their devices. Setting it back to false continues the study."""
