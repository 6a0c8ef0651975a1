"""The plug-in's own error."""


class UnsupportedError(NotImplementedError):
    """The message is a reason, and then any flag that would avoid it."""
