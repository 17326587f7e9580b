"""The error that a person can act on."""


class UserError(Exception):
    """A fault in the input, the settings or the host. Shown as one message, with no traceback."""
