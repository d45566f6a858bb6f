"""What an exported program returns."""

from __future__ import annotations

OK, WRONG_WEIGHTS, TOO_LARGE = range(3)


class Statuses:
    """The message of each status code. Guards and checks are given codes as they are met."""

    def __init__(self) -> None:
        self.messages = {
            "Success.": OK,
            "These are not the weights that were exported with this code.": WRONG_WEIGHTS,
            "The sizes are so large that arithmetic on them overflows 64 bits.": TOO_LARGE,
        }

    def number(self, message: str) -> int:
        return self.messages.setdefault(message, len(self.messages))
