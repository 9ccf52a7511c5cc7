"""One installation of the chart: its settings, its table of tenants, and its Deployments."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import yaml

from enginetune.api.base import GROUP
from enginetune.api.errors import BadInputError, ClusterError
from enginetune.api.messages import argument
from enginetune.catalog.base import CatalogBackend
from enginetune.catalog.cluster import ClusterCatalog
from enginetune.catalog.kube import Api, Document, RefusedError
from enginetune.catalog.tunnel import installations
from enginetune.store.tenant import TABLE, Tenant

_RESTART_SECONDS = 600


@dataclass(frozen=True)
class Installation:
    """A release of the chart, as an administrator of the cluster sees it."""

    catalog: ClusterCatalog
    namespace: str
    name: str
    settings: Document
    """The operator's settings file."""

    @classmethod
    def of(cls, catalog: CatalogBackend, namespace: str | None = None) -> Self:
        if not isinstance(catalog, ClusterCatalog):
            raise BadInputError("This command works only on a cluster. Name one with " + argument("cluster") + ".")
        try:
            found = sorted(each for each in installations(catalog.api) if namespace in (None, each[0]))
        except RefusedError as error:
            raise ClusterError(f"{error} This command is for an administrator of the cluster.") from None
        if not found:
            raise ClusterError(f"enginetune's chart is not installed in {namespace or catalog}.")
        if len(found) > 1:
            places = " and ".join(place for place, _ in found)
            raise BadInputError(
                f"The chart is installed in {places}. Choose one with " + argument("installation") + "."
            )
        settings = catalog.api.call("GET", "/api/v1/namespaces/{}/configmaps/{}".format(*found[0]))
        return cls(catalog, *found[0], yaml.safe_load(settings["data"]["settings.yaml"]))

    @property
    def api(self) -> Api:
        return self.catalog.api

    @property
    def store_uri(self) -> str:
        uri: str = self.settings["storeUri"]
        return uri.rstrip("/")

    def stores_of(self, namespace: str) -> list[str]:
        """Returns the stores that the chart names for a namespace."""
        own = self.settings["namespaceStores"].get(namespace)
        return [self.store_uri, *([own["uri"].rstrip("/")] if own else [])]

    def tenants(self) -> dict[str, Tenant]:
        """Returns the tenant of each namespace that exists, by its uid."""
        table = self.api.call("GET", self._table).get("data", {})
        namespaces = (each["metadata"] for each in self.api.find("/api/v1/namespaces"))
        return {metadata["uid"]: Tenant.of_namespace(metadata, table) for metadata in namespaces}

    def assign(self, tenants: Mapping[str, Tenant]) -> None:
        """Makes the namespaces of these uids these tenants."""
        self.api.call("PATCH", self._table, {"data": {uid: str(tenant) for uid, tenant in tenants.items()}})
        self.restart("operator")

    def restart(self, component: str) -> str:
        """Restarts a Deployment, and waits for it. Returns the cluster's time at which it was ready."""
        name = f"{self.name}-{component}"
        path, deadline = f"/apis/apps/v1/namespaces/{self.namespace}/deployments/{name}", time.monotonic()
        change = {"metadata": {"annotations": {f"{GROUP}/restart": uuid.uuid4().hex}}}
        deployment = self.api.call("PATCH", path, {"spec": {"template": change}})
        while not _is_rolled_out(deployment):
            if time.monotonic() > deadline + _RESTART_SECONDS:
                raise ClusterError(f"{self.namespace}/{name} has not come back. Mend that, and run this command again.")
            time.sleep(0.5)
            deployment = self.api.call("GET", path)
        ready: str = max(condition["lastUpdateTime"] for condition in deployment["status"]["conditions"])
        return ready

    @property
    def _table(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/configmaps/{TABLE}"


def _is_rolled_out(deployment: Document) -> bool:
    status = deployment["status"]
    counts = {status.get(name, 0) for name in ("replicas", "updatedReplicas", "availableReplicas")}
    return status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == {
        deployment["spec"]["replicas"]
    }
