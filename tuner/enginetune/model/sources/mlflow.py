"""Models in an MLflow registry, through its REST API."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import httpx
import yaml

from enginetune.api.errors import DownloadFailedError, InvalidModelError, SourceNotFoundError
from enginetune.api.identity import REGISTERED
from enginetune.api.messages import redact
from enginetune.model.sources.base import Role, Source, credential, save_download
from enginetune.model.sources.web import TIMEOUT

_LOGIN = "Set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
_IN_A_CLUSTER = "(in a cluster, in the Secret that secretRef names)"
# The field of each flavor that names its model's file or folder.
_FLAVORS = {"onnx": "data", "transformers": "model_binary", "pytorch": "model_data"}
_SENTENCE_TRANSFORMER = "model.sentence_transformer"
_COMPONENTS = ("tokenizer", "image_processor", "feature_extractor", "processor")


class _Server:
    """An MLflow server, with the login for it."""

    def __init__(self, variable: str, role: Role) -> None:
        url = credential(role, variable) or credential(role, "MLFLOW_TRACKING_URI") or ""
        if not url.startswith(("http://", "https://")):
            raise SourceNotFoundError(f"models:/ needs MLFLOW_TRACKING_URI with the server's URL {_IN_A_CLUSTER}.")
        self._url = url.rstrip("/")
        user, password, token = (credential(role, f"MLFLOW_TRACKING_{n}") for n in ("USERNAME", "PASSWORD", "TOKEN"))
        self._auth = (user, password or "") if user else None
        self._headers = {"Authorization": f"Bearer {token}"} if token and not user else {}

    def ask(self, route: str, **query: str) -> dict[str, Any]:
        with self.get(route, **query) as answer:
            answer.read()
            content: dict[str, Any] = answer.json()
        if answer.is_client_error:
            raise SourceNotFoundError(f"MLflow says: {str(content.get('message')).rstrip('.')}. Check the URI.")
        return content

    @contextmanager
    def get(self, route: str, **query: str) -> Iterator[httpx.Response]:
        url, shown = f"{self._url}/api/2.0/{route}", redact(self._url)
        login: dict[str, Any] = {"auth": self._auth, "headers": self._headers}
        try:
            with httpx.stream("GET", url, params=query, timeout=TIMEOUT, follow_redirects=True, **login) as answer:
                if answer.status_code in (401, 403):
                    raise SourceNotFoundError(
                        f"{shown} refused with HTTP {answer.status_code}. {_LOGIN} {_IN_A_CLUSTER}."
                    )
                if answer.is_server_error:
                    answer.raise_for_status()
                yield answer
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            cause = redact(str(error)).splitlines()[0].rstrip(".")
            raise DownloadFailedError(f"Cannot ask MLflow at {shown}: {cause}. Check MLFLOW_TRACKING_URI.") from None


class _ProxiedArtifacts(Source):
    """The files that a tracking server hands out itself."""

    def __init__(self, uri: str, server: _Server, downloads: Path) -> None:
        self.path = PurePosixPath(unquote(urlsplit(uri).path).lstrip("/"))
        self._server, self._downloads = server, downloads

    def get(self, path: PurePosixPath) -> Path | None:
        if not any(each["path"] == path.name and not each["is_dir"] for each in self._listing(path.parent)):
            return None
        with self._server.get(f"mlflow-artifacts/artifacts/{quote(str(path))}") as answer:
            return save_download(answer.raise_for_status().iter_bytes(2**20), self.show(path), self._downloads)

    def files(self, folder: PurePosixPath) -> list[PurePosixPath]:
        listed = ((folder / posixpath.basename(each["path"]), each["is_dir"]) for each in self._listing(folder))
        return sorted(file for path, is_folder in listed for file in (self.files(path) if is_folder else [path]))

    def show(self, path: PurePosixPath) -> str:
        return f"mlflow-artifacts:/{path}"

    def _listing(self, folder: PurePosixPath) -> list[dict[str, Any]]:
        return list(self._server.ask("mlflow-artifacts/artifacts", path=str(folder)).get("files", []))


class MlflowSource(Source):
    """One version of a registered model. An alias is resolved once, so all files are of the same version."""

    def __init__(self, uri: str, role: Role, downloads: Path, open_source: Callable[[str], Source]) -> None:
        if not (named := REGISTERED.fullmatch(uri)):
            raise ValueError("its form is models:/NAME@ALIAS or models:/NAME/VERSION")
        registry, name, version = _Server("MLFLOW_REGISTRY_URI", role), named["name"], named["version"]
        if not version:
            found = registry.ask("mlflow/registered-models/alias", name=name, alias=named["alias"])
            version = found["model_version"]["version"]
        self.registered = f"models:/{name}/{version}"
        place = registry.ask("mlflow/model-versions/get-download-uri", name=name, version=version)["artifact_uri"]
        is_proxied = place.startswith("mlflow-artifacts:")
        self._files = (
            _ProxiedArtifacts(place, _Server("MLFLOW_TRACKING_URI", role), downloads)
            if is_proxied
            else open_source(place)
        )
        self._root = self._files.path
        self.path = self._root / self._model_path()

    def get(self, path: PurePosixPath) -> Path | None:
        # The flavor of transformers keeps the tokenizer and the image settings apart from the checkpoint.
        apart = [self._root / "components" / each / path.name for each in _COMPONENTS] * (path.parent == self.path)
        return next(filter(None, map(self._files.get, [path, *apart])), None)

    def files(self, folder: PurePosixPath) -> list[PurePosixPath]:
        apart = self._files.files(self._root / "components") if folder == self.path else []
        return sorted({*self._files.files(folder), *(folder / path.name for path in apart)})

    def show(self, path: PurePosixPath) -> str:
        return posixpath.normpath(f"{self.registered}/{posixpath.relpath(path, self._root)}")

    def _model_path(self) -> str:
        """Returns the model's place among the version's files. Without an MLmodel file, that is the whole folder."""
        if not (description := self._files.get(self._root / "MLmodel")):
            return ""
        flavors = yaml.safe_load(description.read_bytes())["flavors"]
        if "sentence_transformers" in flavors:
            return _SENTENCE_TRANSFORMER
        path = next((flavors[name].get(field) for name, field in _FLAVORS.items() if name in flavors), None)
        if not path or posixpath.normpath(path).startswith(("/", "..")):
            raise InvalidModelError(
                f"{self.registered} has the flavors {', '.join(flavors)}, and no files that can be tuned. "
                "Log it with mlflow.onnx, or with mlflow.transformers and save_pretrained=True."
            )
        return str(path)
