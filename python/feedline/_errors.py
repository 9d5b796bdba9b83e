"""The exceptions that feedline raises."""

import errno


class FeedlineError(Exception):
    """The base of feedline's own exceptions."""

    __module__ = "feedline"


class DataError(FeedlineError, ValueError):
    """One element is bad. The message names its stage and position; `ignore_errors` can skip it."""

    __module__ = "feedline"


class CacheError(FeedlineError):
    """A cache entry cannot be used. The message names the file and the cure."""

    __module__ = "feedline"


class StateError(FeedlineError):
    """A saved state does not belong to this pipeline."""

    __module__ = "feedline"


_OUTAGES = {
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ESTALE,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
}
# HTTP clients have classes of their own for these, which do not derive from the built-in ones.
_OUTAGE_NAMES = {"ConnectionError", "ConnectError", "TimeoutError", "Timeout", "TimeoutException", "gaierror"}


def may_be_skipped(error: BaseException | None) -> bool:
    """False if `error`, or one behind it, is the fault of the machine or the network and not of an element."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if (
            isinstance(error, MemoryError | CacheError)
            or (isinstance(error, OSError) and error.errno in _OUTAGES)
            or any(base.__name__ in _OUTAGE_NAMES for base in type(error).__mro__)
        ):
            return False
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return True
