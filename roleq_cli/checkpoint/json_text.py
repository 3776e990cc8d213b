"""Reading JSON that nothing vouches for, and writing it compactly."""

import json
from collections import Counter
from typing import Any

from roleq_cli.errors import BadFileError


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} stands twice")
    return found


def parse_object(text: bytes | str, what: str) -> dict[str, Any]:
    try:
        found = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise BadFileError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(found, dict):
        raise BadFileError(f"{what} is not a JSON object.")
    return found


def is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which no file can hold."""
    return isinstance(value, str) and (value.isascii() or value.encode(errors="replace").decode() == value)


def is_text_map(value: object) -> bool:
    return isinstance(value, dict) and all(is_text(key) and is_text(text) for key, text in value.items())


def compact_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
