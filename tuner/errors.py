"""Defines the errors and reasons that a user can act on. The CLI prints no traceback for them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    """Why something cannot be done. Programs compare its `code`, and people read its text."""

    code: str
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.text}; {self.remedy}" if self.remedy else self.text


class TuneError(Exception):
    """Bad usage or input. It prints as `place: message; remedy`.

    Args:
        message: What is wrong, with the offending value.
        code: A short name for the kind of fault, for programs to compare.
        place: The file and line, or the flag.
        remedy: What the user can do about it.
    """

    exit_code = 2

    def __init__(self, message: str, *, code: str = "", place: str = "", remedy: str = "") -> None:
        super().__init__(message)
        self.reason = Reason(code, message, remedy)
        self.place = place

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}" if self.place else str(self.reason)

    def at(self, place: str) -> "TuneError":
        """Returns a `TuneError` with the same reason, located at `place`.

        If the message starts with `place`, that prefix is removed so that it does not print twice.
        """
        reason = self.reason
        message = reason.text.removeprefix(f"{place}: ")
        return TuneError(message, code=reason.code, place=place, remedy=reason.remedy)


class NoKernelError(TuneError):
    """The input was valid, but no kernel can run the shape."""

    exit_code = 1
