"""The errors that bad input raises, and messages that are worded for Python and for the command."""

import shlex
from collections.abc import Hashable, Iterable
from typing import Self


class Message(str):
    """Text for a Python user, which also holds its wording for a user of the `copulahmm` command.

    Write only the part that differs: `"Raise " + Message("max_iter", "--max-iter") + "."`.
    Both wordings survive `+`, `str`, `.format`, `join_messages`, pickling, and use as the text of
    an error or a warning. An f-string or another method of `str` keeps only the Python wording.
    """

    command: str

    def __new__(cls, python: str, command: str) -> Self:
        message = super().__new__(cls, python)
        message.command = command
        return message

    def __getnewargs__(self) -> tuple[str, str]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return super().__str__(), self.command

    def __str__(self) -> Self:
        return self

    def __add__(self, other: str) -> "Message":  # pyright: ignore[reportIncompatibleMethodOverride]
        return join_messages("", [self, other])

    def __radd__(self, other: str) -> "Message":
        return join_messages("", [other, self])

    def format(self, *values: object, **named: object) -> "Message":  # pyright: ignore[reportIncompatibleMethodOverride]
        return Message(super().format(*values, **named), self.command.format(*values, **named))


def join_messages(separator: str, parts: Iterable[str]) -> Message:
    """Return `separator.join(parts)` in both wordings."""
    parts = list(parts)
    return Message(separator.join(parts), separator.join(map(for_command, parts)))


def for_command(text: str) -> str:
    """Return the command's wording of a `Message`, and any other text as it is."""
    return text.command if isinstance(text, Message) else text


def argument(name: str, value: str | list[str] | None = None) -> Message:
    """Return a keyword argument, with its value if one is given, and the option of that name."""
    option = "--" + name.replace("_", "-")
    if value is None:
        return Message(f"`{name}`", option)
    values = value if isinstance(value, list) else [value]
    return Message(f"{name}={value!r}", " ".join(shlex.join([option, word]) for word in values))


class _InputError(ValueError):
    """The fields that `DataError` and `ModelError` share."""

    def __init__(
        self,
        message: str,
        *,
        subject: Hashable | None = None,
        row: int | None = None,
        column: str | None = None,
    ):
        super().__init__(message)
        self.subject = subject
        self.row = row
        self.column = column

    def with_message(self, message: str) -> Self:
        """Return an error of the same type about the same place, with another message."""
        return type(self)(message, subject=self.subject, row=self.row, column=self.column)


class DataError(_InputError):
    """The table cannot be used as it is. The message names the place and the way out.

    The attributes describe the first fault that the message names, and are None where unknown.

    Attributes:
        subject: The subject's id.
        row: The row as the message numbers it: its position in the table, counting from 0, or its
            number in the file that the table was read from.
        column: The column's name.
    """


class ModelError(_InputError):
    """The model cannot be used as it is. The message names the part and the way out.

    It has the attributes `subject`, `row` and `column` of `DataError`, which are mostly None.
    """
