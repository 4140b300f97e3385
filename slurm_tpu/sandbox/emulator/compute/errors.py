"""How Compute Engine refuses: in HTTP with a reason, or later on with a code."""

from slurm_tpu.sandbox.emulator.resources import Demand
from slurm_tpu.sandbox.emulator.specs import AccountState, Json
from slurm_tpu.sandbox.emulator.status import ApiError, Code

_REFUSALS = {
    Code.INVALID_ARGUMENT: (400, "invalid"),
    Code.NOT_FOUND: (404, "notFound"),
    Code.ALREADY_EXISTS: (409, "alreadyExists"),
    Code.PERMISSION_DENIED: (403, "forbidden"),
    Code.RESOURCE_EXHAUSTED: (403, "rateLimitExceeded"),
    Code.FAILED_PRECONDITION: (412, "conditionNotMet"),
    Code.ABORTED: (400, "resourceNotReady"),
    Code.UNAVAILABLE: (503, "backendError"),
    Code.DEADLINE_EXCEEDED: (504, "backendError"),
}


class ProblemError(ApiError):
    """What an operation ends in, or a group shows while it waits."""

    def __init__(self, text_code: str, message: str) -> None:
        super().__init__(Code.FAILED_PRECONDITION, message)
        self.text_code = text_code


def refusal(error: ApiError) -> tuple[int, Json]:
    """The HTTP status and the body. Unlike other APIs' errors, it has no `status`."""
    status, reason = _REFUSALS.get(error.code, (500, "backendError"))
    message = error.message.replace("tpu.googleapis", "compute.googleapis")
    detail = {"message": message, "domain": "global", "reason": reason}
    return status, {"error": {"code": status, "message": message, "errors": [detail]}}


def problems(error: ApiError) -> Json:
    code = error.text_code if isinstance(error, ProblemError) else "INTERNAL_ERROR"
    return {"errors": [{"code": code, "message": error.message}]}


def invalid(field: str, why: str) -> ApiError:
    return ApiError(Code.INVALID_ARGUMENT, f"Invalid value for field '{field}': {why}")


def not_found(path: str) -> ApiError:
    return ApiError(Code.NOT_FOUND, f"The resource '{path}' was not found")


def already_exists(path: str) -> ApiError:
    return ApiError(Code.ALREADY_EXISTS, f"The resource '{path}' already exists")


def not_ready(path: str) -> ApiError:
    return ApiError(Code.ABORTED, f"The resource '{path}' is not ready")


def unusable_account(email: str, state: AccountState) -> ProblemError:
    if state == "missing":
        text = f"The resource '{email}' of type 'serviceAccount' was not found."
        return ProblemError("EXTERNAL_RESOURCE_NOT_FOUND", text)
    text = (
        f"The user does not have access to service account '{email}'.  "
        "User: 'controller@sandbox.iam.gserviceaccount.com'.  Ask a project owner to grant you "
        "the iam.serviceAccountUser role on the service account"
    )
    return ProblemError("SERVICE_ACCOUNT_ACCESS_DENIED", text)


def over_quota(demand: Demand) -> ProblemError:
    name = "TPUS_PER_TPU_FAMILY" if demand.tier == "on_demand" else "PREEMPTIBLE_TPUS"
    region = demand.zone.rpartition("-")[0]
    return ProblemError("QUOTA_EXCEEDED", f"Quota '{name}' exceeded in region {region}.")


def no_capacity(demand: Demand, cause: ApiError) -> ApiError:
    """Why the chips cannot be had, in this API's words."""
    name = demand.reservation.name if demand.reservation else "-"
    if cause.code is Code.RESOURCE_EXHAUSTED:
        zone = f"projects/{demand.project}/zones/{demand.zone}"
        text = f"The zone '{zone}' does not have enough resources available to fulfill the request."
        return ProblemError("ZONE_RESOURCE_POOL_EXHAUSTED", text)
    if cause.code is Code.FAILED_PRECONDITION:
        text = f"Specified reservation {name} does not have available resources for the request."
        return ProblemError("CONDITION_NOT_MET", text)
    if cause.code is Code.NOT_FOUND:
        return ProblemError("CONDITION_NOT_MET", f"Specified reservation {name} does not exist.")
    return cause
