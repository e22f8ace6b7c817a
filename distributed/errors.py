"""The error that every package raises for a start that cannot succeed."""


class StartupError(Exception):
    """The server cannot start. The message is one line that names the cause."""
