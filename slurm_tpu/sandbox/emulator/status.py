"""The errors that the emulated APIs return, in Google's words."""

from enum import IntEnum


class Code(IntEnum):
    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class ApiError(Exception):
    """An error that a call raises, or that a failed operation or queued resource keeps."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class LateError(ApiError):
    """An error that ends a create or a start only after the hosts have booted."""


def bad_request(detail: str) -> ApiError:
    return ApiError(Code.INVALID_ARGUMENT, f"Cloud TPU received a bad request. {detail}")


def not_found(path: str) -> ApiError:
    return ApiError(Code.NOT_FOUND, f"Resource '{path}' was not found")


def already_exists(path: str) -> ApiError:
    return ApiError(Code.ALREADY_EXISTS, f"Resource '{path}' already exists")


def cannot_act_as(email: str) -> ApiError:
    """Returns IAM's usual refusal. Google does not document the TPU API's own words for it."""
    return ApiError(
        Code.PERMISSION_DENIED,
        f"Permission 'iam.serviceAccounts.actAs' denied on service account {email} "
        "(or it may not exist).",
    )


def busy() -> ApiError:
    return ApiError(Code.ABORTED, "unable to queue the operation")


def internal() -> ApiError:
    return ApiError(Code.INTERNAL, "an internal error has occurred [EID: 0x5f3c9a71d2e04b68]")


def unavailable() -> ApiError:
    return ApiError(Code.UNAVAILABLE, "The service is currently unavailable.")


def stockout(zone: str) -> ApiError:
    return ApiError(
        Code.RESOURCE_EXHAUSTED,
        f'There is no more capacity in the zone "{zone}"; you can try in another zone.',
    )


def rate_limited(method: str) -> ApiError:
    return ApiError(
        Code.RESOURCE_EXHAUSTED,
        f"Quota exceeded for limit 'Maximum number of {method} requests per minute' "
        "of service 'tpu.googleapis.com'.",
    )
