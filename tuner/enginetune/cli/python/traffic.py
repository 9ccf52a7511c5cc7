"""Asks a running server for the sizes of its calls."""

import httpx

from enginetune.api.errors import BadInputError
from enginetune.api.messages import argument, redact
from enginetune.api.serving import STATUS_PATH, ServerReport
from enginetune.api.spec import TuningJob
from enginetune.api.traffic import mix_of


def with_traffic_of(url: str, job: TuningJob) -> TuningJob:
    """Returns the job with the mix that a server has had since it started."""
    address = url.rstrip("/").removesuffix("/v1") if "://" in url else f"http://{url.rstrip('/')}"
    try:
        answer = httpx.get(address + STATUS_PATH, timeout=10).raise_for_status()
        report = ServerReport.model_validate_json(answer.content, extra="ignore")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        cause = redact(f"{address}: {str(error).splitlines()[0].rstrip('.')}")
        raise BadInputError(
            argument("traffic_from") + f": cannot read {cause}. Give the HTTP address of an `enginetune serve`."
        ) from None
    if not report.calls:
        raise BadInputError(argument("traffic_from") + f": {redact(address)} has answered no call yet. Ask it later.")
    inputs = job.spec.inputs.replace(traffic=mix_of(report.calls, job.spec.objective.goal))
    return job.replace(spec=job.spec.replace(inputs=inputs))
