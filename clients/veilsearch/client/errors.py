"""Every error that the library raises. A message names the cause and, where there is one, the next step."""


class VeilsearchError(Exception):
    """The base of every error that veilsearch raises. Its message names the cause and the next step."""


class InvalidInput(VeilsearchError):
    """An argument or a file is malformed or past a limit. Nothing was changed."""


class NotFound(VeilsearchError):
    """The collection, record, payload or file does not exist."""


class AlreadyExists(VeilsearchError):
    """The collection or file exists, and was left as it is."""


class PermissionDenied(VeilsearchError):
    """The key, passphrase or token does not allow this."""


class IntegrityError(VeilsearchError):
    """The server's data is not what the owner signed: altered, incomplete or rolled back."""


class Damaged(IntegrityError):
    """The server cannot read what it stored for a collection. Restore that one from a backup, or drop it."""


class Unavailable(VeilsearchError):
    """The service did not answer in time, or could not do the work now."""
