"""The library's statuses, as exceptions."""

import enum


class Status(enum.IntEnum):
    """gpupool_status."""

    OK = 0
    UNKNOWN = 1
    INVALID_ARGUMENT = 2
    OUT_OF_RANGE = 3
    NOT_FOUND = 4
    LEASE_LOST = 5
    OUT_OF_MEMORY = 6
    LIMIT_EXCEEDED = 7
    DEVICE_FAILED = 8
    SHUTTING_DOWN = 9
    UNSUPPORTED = 10
    INTERNAL = 11
    OUT_OF_HOST_MEMORY = 12
    UNAVAILABLE = 13
    DEADLINE_EXCEEDED = 14
    PROTOCOL_ERROR = 15
    CANCELLED = 16
    FORKED = 17
    INVALID_POINTER = 18
    BUFFER_TOO_SMALL = 19
    NO_SUCH_HEAP = 20
    QUOTA_EXCEEDED = 21
    SEALED = 22
    NOT_MAPPABLE = 23
    WRONG_STATE = 24
    UNAUTHENTICATED = 25
    PERMISSION_DENIED = 26
    TLS_FAILED = 27


class Error(Exception):
    """Any failure that the library reports. Programs branch on `status`; people read the text."""

    status: Status = Status.UNKNOWN


class InvalidArgumentError(Error, ValueError):
    """Nonsense, or past a limit of one request."""

    status = Status.INVALID_ARGUMENT


class OutOfRangeError(Error, ValueError):
    """A range that leaves its buffer."""

    status = Status.OUT_OF_RANGE


class NotFoundError(Error, LookupError):
    """No such device, allocation or name."""

    status = Status.NOT_FOUND


class LeaseLostError(Error):
    """The lease has ended, and its memory is gone unless it is mapped."""

    status = Status.LEASE_LOST


class OutOfMemoryError(Error):
    """The device cannot hold the request now."""

    status = Status.OUT_OF_MEMORY


class QuotaExceededError(Error):
    """Over the tenant's quota or the lease's limit."""

    status = Status.QUOTA_EXCEEDED


class SealedError(Error):
    """The memory is sealed, and so read-only."""

    status = Status.SEALED


class NotMappableError(Error):
    """That memory cannot be mapped, or not from here."""

    status = Status.NOT_MAPPABLE


class UnavailableError(Error, ConnectionError):
    """The server cannot be reached."""

    status = Status.UNAVAILABLE


class DeadlineExceededError(Error, TimeoutError):
    """The server did not answer, or a wait did not end, in time."""

    status = Status.DEADLINE_EXCEEDED


class UnauthenticatedError(Error):
    """The server does not know the caller."""

    status = Status.UNAUTHENTICATED


class PermissionDeniedError(Error):
    """The caller's role does not allow it."""

    status = Status.PERMISSION_DENIED


class ForkedError(Error):
    """Called in the child of a process that had connected."""

    status = Status.FORKED


_CLASSES = {kind.status: kind for kind in Error.__subclasses__()}
_STATUSES = {status.value: status for status in Status}


def error_for(number: int, message: str) -> Error:
    status = _STATUSES.get(number, Status.UNKNOWN)
    error = _CLASSES.get(status, Error)(message)
    error.status = status
    return error
