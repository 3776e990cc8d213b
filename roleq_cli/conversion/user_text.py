"""Calibration text from a user's file: .txt, .jsonl or .parquet."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
lazy from pyarrow import ArrowException, parquet

from roleq_cli.conversion.recipes import Recipe
from roleq_cli.errors import RoleqError, about, library_errors, os_errors
from roleq_cli.progress import Note, Progress
from roleq_cli.ternary.workers import runs

LEAST_WINDOWS = 8
MAX_RECORD_CHARACTERS = 20_000_000
_CHARACTERS_READ_PER_TOKEN = 16  # about four times what is needed, so that windows come from many documents
_ONE_CHAT_IN = 3
_EXCHANGE_SENTENCES = 4


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1):
                if "\0" in line:
                    raise UnicodeError
                if line.strip():
                    yield number, line.rstrip()
        except UnicodeError:
            raise RoleqError("is not text in UTF-8.") from None


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in _lines(path):
        try:
            yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            if len(line) >= MAX_RECORD_CHARACTERS:
                raise RoleqError(f"line {number} passes the limit of {MAX_RECORD_CHARACTERS:,} characters.") from None
            cause = getattr(error, "msg", error)
            raise RoleqError(f"line {number} is not JSON ({cause}); each line must hold one whole record.") from None


def _parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except ArrowException as error:
        raise RoleqError(f"is not a Parquet file that can be read: {error}") from None


def _record_text(place: str, record: Any, tokenizer: Any) -> str:
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    if isinstance(fields.get("text"), str):
        return fields["text"].replace("\r\n", "\n").encode(errors="replace").decode().rstrip()
    if "text" in fields and fields["text"] is None and fields.get("messages") is None:
        return ""
    if not isinstance(fields.get("messages"), list):
        raise RoleqError(f"{place} has neither a 'text' string nor a 'messages' list.")
    if not all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in fields["messages"]):
        raise RoleqError(f"{place} has a message without a 'role' and a 'content'.")
    if not tokenizer.chat_template:
        raise RoleqError(f"{place} has 'messages', but the model has no chat template.")
    with library_errors(f"{place} has messages that the chat template refuses"):
        return tokenizer.apply_chat_template(fields["messages"], tokenize=False).rstrip()


def _documents(path: Path, tokenizer: Any) -> Iterator[str]:
    kind = path.suffix.lower()
    if kind in (".jsonl", ".ndjson", ".json", ".parquet"):
        records = _parquet_records(path) if kind == ".parquet" else _json_records(path)
        return (_record_text(place, record, tokenizer) for place, record in records)
    return (line for _, line in _lines(path))


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every text."""
    return [tokenizer.bos_token_id] if tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id] else []


def _as_chat(window: Tensor, tokenizer: Any) -> Tensor:
    """Its sentences dealt out to a user and an assistant, so that the template's own tokens are calibrated too."""
    sentences = re.split(r"(?<=[.!?])\s+", tokenizer.decode(window, skip_special_tokens=True))
    messages = []
    for run in runs(len(sentences), _EXCHANGE_SENTENCES):
        asked, *answered = sentences[run]
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": " ".join(answered)}]
    with library_errors("the model's chat template fails on it"):
        chat = tokenizer(tokenizer.apply_chat_template(messages, tokenize=False), add_special_tokens=False).input_ids
    return torch.cat((window.new_tensor(chat), window))[: len(window)]


def read_calibration(
    path: Path, tokenizer: Any, vocabulary: int, recipe: Recipe, seed: int, progress: Progress
) -> Tensor:
    """Windows [n, tokens], drawn from the start of the file."""
    wanted, documents = recipe.text_windows + recipe.held_out_windows, []
    with os_errors(path), about(f"{path}:"):
        if tokenizer is None:
            raise RoleqError("cannot be used, since the model has no tokenizer.")
        left = wanted * recipe.window * _CHARACTERS_READ_PER_TOKEN
        for document in filter(None, _documents(path, tokenizer)):
            documents.append(document[:left])
            if (left := left - len(document)) <= 0:
                break
        tokens = torch.tensor(tokenizer("\n".join(documents), add_special_tokens=False).input_ids, dtype=torch.long)
        opening = torch.tensor(opening_tokens(tokenizer), dtype=torch.long)
        length = recipe.window - len(opening)
        if (count := len(tokens) // length) < LEAST_WINDOWS:
            raise RoleqError(
                f"has {len(tokens):,} tokens; at least {LEAST_WINDOWS * length:,} are needed, "
                f"and this effort uses up to {wanted * length:,}."
            )
        chosen = torch.randperm(count, generator=torch.Generator().manual_seed(seed))[:wanted]
        bodies = tokens[: count * length].view(count, length)[chosen]
        windows = torch.cat((opening.expand(len(chosen), -1), bodies), dim=1)
        if tokenizer.chat_template:
            for window in windows[1::_ONE_CHAT_IN]:
                if set(window[len(opening) :].tolist()).isdisjoint(tokenizer.all_special_ids):  # else chat already
                    window[:] = _as_chat(window, tokenizer)
        if (largest := int(max(tokens.max(), windows.max()))) >= vocabulary:
            raise RoleqError(f"gives the token {largest}, and the model has only {vocabulary:,}.")
    if count < wanted:
        progress(Note(f"{path}: has {len(tokens):,} tokens; {wanted * length:,} would give a better model."))
    return windows
