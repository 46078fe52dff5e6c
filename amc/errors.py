"""The error for mistakes that the user can put right."""


class AmcError(ValueError):
    """Bad input. The message is one line that names the cause; the CLI prints it as it is."""
