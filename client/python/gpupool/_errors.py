"""The library's statuses, as exceptions."""

from gpupool._abi import Status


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
