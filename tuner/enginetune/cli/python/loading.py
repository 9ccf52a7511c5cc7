"""The function `enginetune.load` opens an engine by its folder, its URI or its name."""

import os

from enginetune.api.errors import EngineNotFoundError, InvalidEngineError
from enginetune.catalog.locate import is_location
from enginetune.runtime import loading
from enginetune.runtime.engine import Engine


def load(uri: str | os.PathLike[str], *, digest: str | None = None, any_version: bool = False) -> Engine:
    """Load an engine with its tuned settings.

        engine = enginetune.load("resnet50")
        engine = enginetune.load("oci://registry.example.com/models/resnet50:h100")

    It takes a folder, a file://, s3://, gs://, az:// or oci:// URI, or the name of a model or an engine in the catalog
    of ./enginetune-output, or else of the cluster. For another catalog, see `Catalog.load`.

    Every file is checked against its digest, and `digest` pins engine.json itself. The device and the runtime must
    be those that it was tuned for. `any_version` tries another version of the runtime, on which it was not tested.
    """
    if not isinstance(uri, str) or is_location(uri):
        return loading.load(uri, digest=digest, any_version=any_version)
    from enginetune.cli.python.catalog import Catalog

    try:
        return Catalog().load(uri, digest=digest, any_version=any_version)
    except EngineNotFoundError as error:
        what = f"{uri} has no engine.json" if os.path.lexists(uri) else f"There is no folder {uri}"
        raise InvalidEngineError(f"{what}. {error}") from None
