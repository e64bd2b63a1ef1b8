"""A base class for the objects that users hold."""


class ReadOnly:
    """Refuses an assignment such as `chunk.adapter = adapter`, which Python would accept to no effect.

    A subclass sets its own public attributes with `vars(self).update`. Methods can still be patched.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and not callable(getattr(type(self), name, None)):
            raise AttributeError(
                f"{type(self).__name__}.{name} cannot be assigned. Pass the value as an argument, or use one "
                "of the object's methods."
            )
        super().__setattr__(name, value)
