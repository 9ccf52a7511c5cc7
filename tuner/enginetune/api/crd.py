"""Writes the CustomResourceDefinitions: python -m enginetune.api.crd FOLDER..."""

import sys
from pathlib import Path
from typing import Any

import yaml

from enginetune.api import catalog
from enginetune.api.base import GROUP, VERSION, Record
from enginetune.api.engine import EngineSpec
from enginetune.api.spec import TuningJob, TuningJobSpec
from enginetune.api.status import TuningJobStatus
from enginetune.api.tunedmodel import TunedModelSpec, TunedModelStatus

Schema = dict[str, Any]

_FREE_FORM = "x-kubernetes-preserve-unknown-fields"
_HEADER = "# Generated from the models in enginetune.api by `make crds`. Do not edit.\n"
_SOURCES = "hf://, https://, http://, s3://, gs://, az://, models:/, configmap://NAME/FILE or pvc://CLAIM/PATH"


def structural_schema(record: type[Record], *, defaults: bool) -> Schema:
    """Converts a record to the schema that a CRD needs. With `defaults`, the API server fills in absent fields."""
    schema = record.model_json_schema()
    return _Converter(schema.pop("$defs", {}), defaults).convert(schema)


class _Converter:
    def __init__(self, definitions: dict[str, Schema], defaults: bool) -> None:
        self._definitions = definitions
        self._defaults = defaults

    def convert(self, source: Schema) -> Schema:
        schema = self._inline(source)
        schema.pop("title", None)
        if "description" in schema:
            schema["description"] = " ".join(schema["description"].split())
        if schema.get("default") is None or not self._defaults:
            schema.pop("default", None)
        elif "properties" in schema:
            # The server then fills in each field's own default.
            schema["default"] = {}
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if exclusive in schema:
                schema |= {inclusive: schema[exclusive], exclusive: True}
        if "items" in schema:
            schema["items"] = self.convert(schema["items"])
        if "properties" in schema:
            schema["properties"] = {name: self.convert(field) for name, field in schema["properties"].items()}
        self._convert_mapping(schema)
        return schema

    def _convert_mapping(self, schema: Schema) -> None:
        schema.pop("propertyNames", None)  # A structural schema cannot constrain keys.
        values = schema.pop("additionalProperties", False)
        if patterned := schema.pop("patternProperties", None):
            (values,) = patterned.values()
        if values is True:
            schema[_FREE_FORM] = True
        elif values:
            schema["additionalProperties"] = self.convert(values)

    def _inline(self, source: Schema) -> Schema:
        """Resolves `X | None` and references. What the field says of itself wins over what its type says."""
        schema = dict(source)
        if "anyOf" in schema:
            (present,) = [choice for choice in schema.pop("anyOf") if choice != {"type": "null"}]
            schema = present | schema
        if "$ref" not in schema:
            return schema
        definition = dict(self._definition(schema))
        del schema["$ref"]
        if words := definition.pop("enum", None):
            # A choice is read in any case, which an enum cannot say.
            listed = f"{schema.get('description', '')} One of: {', '.join(words)}."
            return definition | schema | {"pattern": f"(?i)^({'|'.join(words)})$", "description": listed}
        return definition | schema

    def _definition(self, reference: Schema) -> Schema:
        return self._definitions[reference["$ref"].rpartition("/")[2]]


def _at(schema: Schema, path: str) -> Schema:
    for name in path.split("."):
        schema = schema["properties"][name]
    return schema


def _require(schema: Schema, rule: str, message: str) -> None:
    schema.setdefault("x-kubernetes-validations", []).append({"rule": rule, "message": message})


def _keyed_by(schema: Schema, key: str) -> None:
    schema |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


def _column(name: str, path: str, kind: str = "string", *, wide: bool = False) -> Schema:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def _label(key: str) -> str:
    return ".metadata.labels." + key.replace(".", r"\.")


def _job_spec() -> Schema:
    spec = structural_schema(TuningJobSpec, defaults=True)
    for path in ("model.uri", "inputs.samples.uri", "inputs.preprocessor.uri"):
        _require(
            _at(spec, path),
            "self.matches('^((hf|https?|s3|gs|az|pvc|configmap)://|models:/)[^/]')",
            f"a pod cannot read a path on your machine; give {_SOURCES}",
        )
    _require(_at(spec, "storage.uri"), "self.matches('^(s3|gs|az)://[^/]')", "give s3://, gs:// or az:// and a bucket")
    for path in ("budget.time", "objective.maxLatency"):
        _require(_at(spec, path), "self.matches('[1-9]')", "must be longer than zero")
    _keyed_by(_at(spec, "targets"), "name")

    # A number or a range. Only a schema without a type allows both, and CEL cannot see into one,
    # so it is the operator that checks min <= opt <= max.
    dim = _at(spec, "inputs.dims")["additionalProperties"]
    del dim["type"]
    dim |= {_FREE_FORM: True, "minimum": 1}
    return spec


def _definition(kind: str, scope: str, description: str, fields: Schema, columns: list[Schema]) -> Schema:
    plural = f"{kind.lower()}s"
    standard = {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    schema = {"type": "object", "description": description, "required": ["spec"], "properties": standard | fields}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [*columns, _column("Age", ".metadata.creationTimestamp", "date")],
        "schema": {"openAPIV3Schema": schema},
    } | ({"subresources": {"status": {}}} if "status" in fields else {})
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": scope,
            "names": {"kind": kind, "plural": plural, "singular": kind.lower(), "categories": ["enginetune"]},
            "versions": [version],
        },
    }


def tuning_job_definition() -> Schema:
    # Until the operator has seen a job, kstatus must not take it for done.
    status = structural_schema(TuningJobStatus, defaults=False) | {"default": {"observedGeneration": 0}}
    _keyed_by(_at(status, "conditions"), "type")
    ready = '.status.conditions[?(@.type=="Ready")]'
    columns = [
        _column("Phase", ".status.phase"),
        _column("Reason", f"{ready}.reason"),
        _column("Trials", ".status.summary.trials", "integer"),
        _column("Backend", ".status.summary.backend"),
        _column("Precision", ".status.summary.precision"),
        _column("Latency", ".status.summary.latency"),
        _column("Speedup", ".status.summary.speedup"),
        _column("GPU-Seconds", ".status.gpuSeconds", "integer", wide=True),
        _column("Message", f"{ready}.message", wide=True),
    ]
    fields = {"spec": _job_spec(), "status": status}
    definition = _definition("TuningJob", "Namespaced", str(TuningJob.__doc__), fields, columns)
    definition["spec"]["names"]["shortNames"] = ["tj"]
    return definition


def tuned_model_definition() -> Schema:
    spec = structural_schema(TunedModelSpec, defaults=True)
    spec["properties"]["template"] = _job_spec() | {"description": _at(spec, "template")["description"]}
    _require(_at(spec, "checkInterval"), "self.matches('[1-9]')", "must be longer than zero")
    status = structural_schema(TunedModelStatus, defaults=False) | {"default": {"observedGeneration": 0}}
    _keyed_by(_at(status, "conditions"), "type")
    # The server's own descriptions of an Engine say it all, and would double the size of this file.
    _at(status, "targets")["items"]["properties"]["engine"] = {
        "type": "object",
        "description": "The spec of the current Engine, for servers that may not read the cluster's catalog.",
        _FREE_FORM: True,
    }
    ready = '.status.conditions[?(@.type=="Ready")]'
    columns = [
        _column("Ready", f"{ready}.status"),
        _column("Reason", f"{ready}.reason"),
        _column("Version", ".status.targets[0].version"),
        _column("Pinned", ".spec.pinnedVersion"),
        _column("URL", ".status.url"),
        _column("Servers", ".status.readyReplicas", "integer", wide=True),
        _column("Message", f"{ready}.message", wide=True),
    ]
    fields = {"spec": spec, "status": status}
    definition = _definition("TunedModel", "Namespaced", str(TunedModelSpec.__doc__), fields, columns)
    definition["spec"]["names"]["shortNames"] = ["tm"]
    (version,) = definition["spec"]["versions"]
    version["subresources"]["scale"] = {
        "specReplicasPath": ".spec.serving.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    whole = version["schema"]["openAPIV3Schema"]
    _require(
        whole,
        "!has(self.spec.serving) || self.metadata.name.matches('^[a-z][-a-z0-9]*$')",
        "with spec.serving, the name is a Service's too: start it with a letter, and use no dots",
    )
    _require(whole, "self.metadata.name.size() <= 63", "the name of a model has at most 63 characters")
    return definition


def engine_definition() -> Schema:
    spec = structural_schema(EngineSpec, defaults=False)
    _require(spec, "self == oldSelf", "an Engine records what was measured and cannot change; tune again instead")
    columns = [
        _column("Current", _label(catalog.CURRENT)),
        _column("Model", ".spec.model.name"),
        _column("Device", ".spec.device.name"),
        _column("Backend", ".spec.backend"),
        _column("Version", ".spec.runtimeVersion"),
        _column("Precision", ".spec.precision"),
        _column("Batch", ".spec.batchSize", "integer"),
        _column("P50-ms", ".spec.latencyMs.p50", "number"),
        _column("Speedup", ".spec.speedup.value", "number"),
        _column("Cost/M", _label(catalog.COST)),
        _column("Pinned", _label(catalog.PINNED), wide=True),
        _column("Model-Version", ".spec.model.version", wide=True),
        _column("Check", ".spec.comparison.result", wide=True),
        _column("Held", _label(catalog.HELD), wide=True),
        _column("Regressed", _label(catalog.REGRESSED), wide=True),
        _column("Target", ".spec.source.target", wide=True),
        _column("Throughput", ".spec.throughput", "number", wide=True),
        _column("Namespace", ".spec.source.namespace", wide=True),
        _column("Job", ".spec.source.job", wide=True),
        _column("URI", ".spec.uri", wide=True),
    ]
    return _definition("Engine", "Cluster", str(EngineSpec.__doc__), {"spec": spec}, columns)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def manifests() -> dict[str, str]:
    """Returns the text of each definition, by its file name."""
    return {
        f"{definition['metadata']['name']}.yaml": _HEADER
        + yaml.dump(definition, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
        for definition in (tuning_job_definition(), tuned_model_definition(), engine_definition())
    }


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in manifests().items():
            (folder / name).write_text(text, encoding="utf-8")
