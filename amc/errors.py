"""The error for mistakes that the user can put right."""


class AmcError(ValueError):
    """Bad input. The message is one line that names the cause; the CLI prints it as it is."""


def first_line(error: BaseException) -> str:
    """What a library's error says, cut to fit such a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
