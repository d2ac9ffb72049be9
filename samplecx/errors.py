"""The exception types for invalid input and cluster failures. Any other exception is an internal error."""


class InputError(ValueError):
    """Raised when an argument, a file or a function that the user supplied is invalid or unsupported."""


class ClusterError(InputError):
    """Raised when a scheduler or its workers are unreachable, or cannot run the job."""
