"""The errors that this package raises about files, models and adapters."""


class Error(ValueError):
    """The base of this package's errors."""


class FormatError(Error):
    """A file is damaged, incomplete, past a limit, or not what it was given as."""


class UnsupportedError(Error):
    """The input is valid, but asks for something that cannot be reproduced exactly here."""


class AdapterError(Error):
    """An adapter cannot be read, filtered, combined or applied as asked."""


class ContextOverflowError(Error):
    """More tokens were given than a session or chunk has room for."""
