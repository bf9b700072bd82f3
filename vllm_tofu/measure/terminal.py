"""What the commands say while they work."""

import sys


def printable(text: str) -> str:
    """One line, with no control character for a terminal to obey."""
    return "".join(char if char.isprintable() else " " for char in text)


def notify(message: str) -> None:
    print(printable(message), file=sys.stderr)
