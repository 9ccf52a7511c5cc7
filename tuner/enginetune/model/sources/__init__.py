"""The sources of models and samples: a path, a volume, the Hugging Face Hub, MLflow, the web or a bucket."""

from pathlib import Path

from enginetune.api.errors import InvalidSpecError
from enginetune.api.messages import redact
from enginetune.api.protocol import VOLUME_FOLDERS
from enginetune.model.sources.base import Role, Source, gather
from enginetune.model.sources.bucket import BucketSource
from enginetune.model.sources.hub import HubSource
from enginetune.model.sources.local import LocalSource, mounted_path
from enginetune.model.sources.mlflow import MlflowSource
from enginetune.model.sources.web import WebSource
from enginetune.store.connect import local_path
from enginetune.store.variables import CLOUD_SCHEMES

__all__ = ["Role", "Source", "gather", "open_source"]


def open_source(uri: str, role: Role, downloads: Path) -> Source:
    """Opens the source that `uri` names. Its files go below `downloads`, unless they are local or in a cache."""
    scheme, has_scheme, rest = uri.partition("://")
    try:
        if not uri.isprintable():
            raise ValueError("it holds a control character")
        if uri.startswith("models:/"):
            return MlflowSource(uri, role, downloads, lambda place: open_source(place, role, downloads))
        if not has_scheme:
            # Not resolved: in the Hugging Face cache, a model's weights are beside the link and not its target.
            return LocalSource(Path(uri).expanduser().absolute())
        if path := local_path(uri):
            return LocalSource(path)
        if scheme in VOLUME_FOLDERS:
            return LocalSource(mounted_path(scheme, rest))
        if scheme == "hf":
            return HubSource(rest, role)
        if scheme in ("https", "http"):
            return WebSource(uri, role, downloads)
        if scheme in CLOUD_SCHEMES:
            return BucketSource(uri, role, downloads)
        raise ValueError(
            "give a path, or a URI that starts with hf://, https://, s3://, gs://, az://, models:/, configmap:// or pvc://"
        )
    except (ValueError, RuntimeError) as error:
        raise InvalidSpecError(redact(f"Cannot use the URI {uri!r}: {error}.")) from None
