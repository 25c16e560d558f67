"""How a command ends."""

FAILED, MISUSED, UNCONVERGED, CRASHED = 1, 2, 3, 70


class Exit(Exception):
    """Ends the command with one line on standard error."""

    def __init__(self, message: str, code: int = FAILED):
        super().__init__(message)
        self.code = code


class Misuse(Exit):
    """The options are wrong, whatever the file holds."""

    def __init__(self, message: str):
        super().__init__(message, MISUSED)
