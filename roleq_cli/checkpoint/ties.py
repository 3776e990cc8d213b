"""Tied weights: those that the config or the metadata declares to be one tensor."""

from collections.abc import Iterator

from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.progress import Note, Progress

HEAD = "lm_head.weight"
_EMBEDDINGS = ("shared", "embed_tokens", "wte", "word_embeddings")


def ties_embeddings(source: Checkpoint) -> bool:
    default = source.architecture is not None and source.architecture.tied_by_default
    return bool((source.config or {}).get("tie_word_embeddings", default))


def _declared(source: Checkpoint) -> Iterator[tuple[str, str]]:
    # safetensors' `save_model` names each tensor that it dropped, with the one that it kept.
    yield from (source.metadata or {}).items()
    if ties_embeddings(source):
        for module in _EMBEDDINGS:
            yield from ((HEAD, name) for name in source.tensors if f".{name}".endswith(f".{module}.weight"))


def stored_twice(source: Checkpoint, progress: Progress) -> dict[str, str]:
    """Each tied tensor that is a copy, with the name of the one to keep."""
    ties: dict[str, str] = {}
    for alias, name in _declared(source):
        name = ties.get(name, name)
        copy, original = source.tensors.get(alias), source.tensors.get(name)
        if not copy or not original or alias == name or alias in ties:
            continue
        if copy.path.exists() and original.path.exists():
            same = copy.equals(original)
        else:
            same = (copy.dtype, copy.shape) == (original.dtype, original.shape)
            progress(Note(f"{source.label}: the size assumes that {alias!r} equals {name!r}, to which it is tied."))
        if same:
            ties = {other: name if kept == alias else kept for other, kept in ties.items()} | {alias: name}
        else:
            progress(Note(f"{source.label}: {alias!r} is tied to {name!r} but differs from it; both are stored."))
    return ties
