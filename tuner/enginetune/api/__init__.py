"""The resources and records that the operator and the tuner share. Needs only pydantic and PyYAML."""
