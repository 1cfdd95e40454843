"""Errors that a user can act on. The CLI prints them without a traceback."""


class TuneError(Exception):
    """Bad usage or input. The message names the value, the place and the remedy."""

    exit_code = 2


class NoKernelError(TuneError):
    """The input was fine, and no kernel can serve it."""

    exit_code = 1
