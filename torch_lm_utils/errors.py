"""The errors that this package raises about files, models and adapters."""


class Error(ValueError):
    """The base class of this package's errors. It is a `ValueError`."""


class FormatError(Error):
    """A file is damaged, incomplete, over a size limit, or not of the expected kind."""


class UnsupportedError(Error):
    """The input is valid, but this package or this install cannot handle it correctly.

    Examples are an unknown model family, a device that is not available, and an extra that is not installed.
    """


class AdapterError(Error):
    """An adapter does not fit the model, or cannot be read, filtered, combined or applied as asked."""


class ContextOverflowError(Error):
    """A sequence would exceed the maximum length of its session, model or rotary table."""
