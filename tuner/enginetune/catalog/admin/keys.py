"""Replaces an installation's keys in two steps, so that no job or server loses the keys that it started with."""

from enginetune.api import labels
from enginetune.api.base import GROUP
from enginetune.api.errors import BadInputError
from enginetune.api.messages import argument
from enginetune.catalog.admin.installation import Installation
from enginetune.catalog.cluster import BUNDLED_URI
from enginetune.catalog.tunnel import RELAY, secret_data
from enginetune.store.tenant import ACCESS_LABEL, EARLIER_SECRET_KEYS, SECRET_KEY, new_keys

_ROTATED = f"{GROUP}/rotated"
"""The time from which jobs and servers are started with the new keys."""


def rotate(installation: Installation) -> None:
    """Makes new keys. The installation's old key ends at once, and the tenants' go on working until `finish`."""
    api, path = installation.api, _secret_path(installation)
    secret = api.call("GET", path)
    old = secret_data(secret)
    keys = new_keys() | {EARLIER_SECRET_KEYS: " ".join([old[SECRET_KEY], *old.get(EARLIER_SECRET_KEYS, "").split()])}
    metadata = {"resourceVersion": secret["metadata"]["resourceVersion"], "annotations": {_ROTATED: None}}
    api.call("PATCH", path, {"metadata": metadata, "stringData": keys})
    # The gateway has to know the new keys before the operator hands them out.
    _restart_gateway(installation)
    api.call("PATCH", path, {"metadata": {"annotations": {_ROTATED: installation.restart("operator")}}})


def holders_of_old_keys(installation: Installation) -> list[str]:
    """Returns the Jobs and the servers' pods that were started before the last rotation, and have not ended."""
    api = installation.api
    secret = api.call("GET", _secret_path(installation))
    if EARLIER_SECRET_KEYS not in secret["data"]:
        return []
    if not (rotated := secret["metadata"].get("annotations", {}).get(_ROTATED)):
        raise BadInputError("The last rotation was cut short. Run it again without " + argument("finish") + ".")
    jobs = [
        ("job", job["metadata"])
        for job in api.find("/apis/batch/v1/jobs", labels.JOB_UID)
        if not any(each["type"] in ("Complete", "Failed") for each in job["status"].get("conditions", []))
    ]
    pods = [
        ("pod", pod["metadata"])
        for pod in api.find("/api/v1/pods", f"{ACCESS_LABEL},!{labels.JOB_UID},app.kubernetes.io/name!={RELAY}")
        if pod["status"]["phase"] not in ("Succeeded", "Failed")
    ]
    return [
        f"{kind} {metadata['namespace']}/{metadata['name']}"
        for kind, metadata in (*jobs, *pods)
        if metadata["creationTimestamp"] <= rotated and "deletionTimestamp" not in metadata
    ]


def finish(installation: Installation, *, force: bool) -> None:
    """Ends all keys from before the last rotation."""
    if not force and (holders := holders_of_old_keys(installation)):
        raise BadInputError(
            f"These still have the old keys: {', '.join(holders)}. Let the jobs end and restart the servers, or cut "
            "them off with " + argument("force") + "."
        )
    installation.api.call("PATCH", _secret_path(installation), {"data": {EARLIER_SECRET_KEYS: None}})
    _restart_gateway(installation)


def _restart_gateway(installation: Installation) -> None:
    installation.restart("store" if installation.store_uri == BUNDLED_URI else "gateway")


def _secret_path(installation: Installation) -> str:
    if not (gateway := installation.settings.get("gateway")):
        raise BadInputError(f"This installation has no keys of its own. Change those of {installation.store_uri}.")
    if not gateway["makesSecret"]:
        raise BadInputError(
            f"The keys are in your own Secret {gateway['secret']}. Give it new ones, with the old secret key in "
            f"{EARLIER_SECRET_KEYS}. Then restart the store, and after it the operator."
        )
    return f"/api/v1/namespaces/{installation.namespace}/secrets/{gateway['secret']}"
