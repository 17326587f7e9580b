"""Why a request was not served, in terms that both fronts can translate."""

from enum import StrEnum

from baton.protocol.errors import UserError


class Fault(StrEnum):
    INVALID = "invalid_request"
    TOO_LONG = "context_length_exceeded"
    TOO_LARGE = "request_too_large"
    UNKNOWN_MODEL = "model_not_found"
    BAD_KEY = "invalid_api_key"
    OVERLOADED = "rate_limit_exceeded"
    UNAVAILABLE = "unavailable"
    SLOW_CLIENT = "slow_client"
    CANCELLED = "cancelled"
    INTERNAL = "internal_error"


class RequestError(UserError):
    """Ends one request. The message may quote the request, so it is never logged."""

    def __init__(
        self,
        message: str,
        fault: Fault = Fault.INVALID,
        *,
        param: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.param = param
        self.retry_after_s = retry_after_s
