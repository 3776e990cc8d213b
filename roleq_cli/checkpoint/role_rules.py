"""Roles as users declare them, on the command line or in a TOML file."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from roleq_cli.checkpoint.tensors import TensorSpec
from roleq_cli.errors import RoleqError, about, os_errors
from roleq_cli.ternary.roles import Role

MAX_ROLES_BYTES = 10_000_000
MAX_DOTS_IN_LINE = 64  # each can nest a table, at a cost that grows with their square

RoleOption = str | Iterable[str] | Mapping[str, str] | None


@dataclass(frozen=True)
class Rule:
    """A role for the tensors that `glob` matches. What it leaves as None, later rules or the table say."""

    glob: str
    role: Role
    origin: str
    transposed: bool | None = None
    stack: bool | None = None

    def matches(self, name: str) -> bool:
        return name == self.glob or fnmatchcase(name, self.glob)


@dataclass(frozen=True)
class Declarations:
    """The rules in order of precedence, and the role of any matrix that nothing else covers."""

    rules: tuple[Rule, ...] = ()
    fallback: Role | None = None


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise RoleqError("has two keys that differ only in letter case.")
    return lowered


def _file_rule(glob: str, entry: object, origin: str) -> Rule:
    with about(f"the rule for {glob!r}:"):
        options = _lowered(entry) if isinstance(entry, dict) else {"role": entry}
        if "role" not in options:
            raise RoleqError("has no role. A pattern with dots in it needs quotes.")
        role = Role.parse(options.pop("role"))
        for key, value in options.items():
            if key not in ("transposed", "stack") or not isinstance(value, bool):
                raise RoleqError(f"has {key} = {value!r}; beside the role, only transposed and stack, true or false.")
        return Rule(glob, role, origin, **options)


def _file_rules(path: Path) -> list[Rule]:
    with os_errors(path), path.open("rb") as file, about(f"{path}:"):
        if len(data := file.read(MAX_ROLES_BYTES + 1)) > MAX_ROLES_BYTES:
            raise RoleqError(f"is larger than the limit of {MAX_ROLES_BYTES:,} bytes.")
        if any(line.count(b".") > MAX_DOTS_IN_LINE for line in data.splitlines() if not line.startswith(b"#")):
            raise RoleqError(f"has a line with more than the limit of {MAX_DOTS_IN_LINE} dots.")
        try:
            document = _lowered(tomllib.loads(b"\n".join(data.splitlines()).decode("utf-8-sig")))
        except UnicodeError:
            raise RoleqError("is not text in UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise RoleqError(f'is not TOML: {error}. A rule reads "*.up.weight" = "reader", with quotes.') from None
        if set(document) != {"roles"} or not isinstance(document["roles"], dict):
            raise RoleqError('must be one [roles] table, with lines such as "*.up.weight" = "reader".')
        return [_file_rule(glob, entry, str(path)) for glob, entry in document["roles"].items()]


def declare(role: RoleOption, roles_file: Path | None) -> Declarations:
    """From `ROLE` and `GLOB=ROLE` texts, or a map from globs to roles, and a roles file."""
    if isinstance(role, Mapping):
        role = [f"{glob}={word}" for glob, word in role.items()]
    rules, fallbacks = [], set()
    for text in [role] if isinstance(role, str) else role or ():
        glob, equals, word = text.rpartition("=")
        with about("--role:"):
            if equals:
                rules.append(Rule(glob, Role.parse(word), "--role"))
            else:
                fallbacks.add(Role.parse(word))
    if len(fallbacks) > 1:
        raise RoleqError("--role: only one role can stand without a pattern; write 'GLOB=ROLE' for the others.")
    return Declarations((*rules, *(_file_rules(roles_file) if roles_file else ())), next(iter(fallbacks), None))


def kind_of(name: str) -> str:
    """The name with `*` for each block's, expert's or member's number."""
    return re.sub(r"(?<![^.\[])\d+(?![^.\]])", "*", name)


def starter_roles(tensors: Iterable[TensorSpec]) -> str:
    """A roles file with a line for each kind of these tensors, for the user to fill in."""
    lines: dict[str, str] = {}
    for tensor in tensors:
        glob = kind_of(re.sub(r"[*?\[]", r"[\g<0>]", tensor.name))
        key = "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(glob, ensure_ascii=False))
        lines.setdefault(key, f'{key} = "?"  # {" x ".join(map(str, tensor.shape))}\n')
    return (
        "# Replace each ? with reader, writer or keep, then pass this file to --roles.\n"
        '# For an [in, out] matrix write { role = "reader", transposed = true }.\n'
        f"[roles]\n{''.join(lines.values())}"
    )
