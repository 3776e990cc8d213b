"""The base of every setting that users give as a word."""

from enum import StrEnum
from typing import Self

from roleq_cli.errors import RoleqError


class Choice(StrEnum):
    """A word from a fixed list, accepted in any letter case."""

    @classmethod
    def parse(cls, word: object) -> Self:
        try:
            return cls(str(word).strip().lower().removeprefix("torch."))
        except ValueError:
            raise RoleqError(f"{word!r} is not one of {', '.join(cls)}.") from None

    @classmethod
    def parse_or_none(cls, word: object) -> Self | None:
        return None if word is None else cls.parse(word)
