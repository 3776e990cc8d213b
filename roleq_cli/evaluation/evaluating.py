"""`eval`: models side by side."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from roleq_cli.checkpoint.accounting import account_of
from roleq_cli.checkpoint.sources import Checkpoint, Source, open_source
from roleq_cli.errors import RoleqError, about, os_errors
from roleq_cli.evaluation.scoring import Predictions, predict, score
from roleq_cli.evaluation.tasks import TaskScore, TaskSet
from roleq_cli.progress import Note, Progress, counter, silent
from roleq_cli.runtime.devices import choose_device, torch_job
from roleq_cli.runtime.loading import is_faster_packed, load_dense, load_packed
from roleq_cli.runtime.stock_parts import load_tokenizer, model_config
from roleq_cli.ternary.kernels.compiling import announcing_compilation

DEFAULT_CONTEXT = 2048
MAX_TEXT_BYTES = 100_000_000
_SPARE_TOKENS = 1024  # a cut in the text changes only the tokens near it


@dataclass(frozen=True)
class Evaluation:
    """One model's scores. For a packed model `bits_per_weight` is that of its blocks' matrices."""

    model: str
    packed: bool
    bits_per_weight: float | None
    file_bytes: int
    ran_packed: bool
    windows: int | None = None
    context: int | None = None
    perplexity: float | None = None
    kl_divergence: float | None = None
    top_token_agreement: float | None = None
    tasks: dict[str, TaskScore] = field(default_factory=dict)
    listed: bool = True  # False for an original that was given only to compare the others with


@dataclass(frozen=True)
class _Text:
    path: Path
    content: str
    windows: int | None
    context: int | None

    @staticmethod
    def read(path: Path, windows: int | None, context: int | None) -> _Text:
        with os_errors(path), path.open(encoding="utf-8-sig") as file:
            try:
                content = "" if path.stat().st_size > MAX_TEXT_BYTES else file.read(MAX_TEXT_BYTES)
            except UnicodeError:
                content = ""
        if not content or "\0" in content:
            raise RoleqError(f"{path}: is not text in UTF-8 of 1 to {MAX_TEXT_BYTES:,} bytes.")
        return _Text(path, content, windows, context)

    def _tokens(self, tokenizer: Any, context: int) -> list[int]:
        """Those of the whole text, or of enough of its start for the windows."""
        wanted = self.windows * context + _SPARE_TOKENS if self.windows else len(self.content)
        length = 6 * wanted
        while len(tokens := tokenizer(self.content[:length]).input_ids) < wanted and length < len(self.content):
            length *= 4
        return tokens

    def cut(self, source: Checkpoint, tokenizer: Any, progress: Progress) -> Tensor:
        """Whole windows that do not overlap, from the text tokenized once."""
        config = model_config(source).get_text_config()
        longest = getattr(config, "max_position_embeddings", None) or self.context or DEFAULT_CONTEXT
        if (context := self.context or min(DEFAULT_CONTEXT, longest)) > longest:
            raise RoleqError(f"{source.label}: has a context of {longest:,} tokens, and --context is {context:,}.")
        tokens = torch.tensor(self._tokens(tokenizer, context), dtype=torch.long)
        if not (count := len(tokens) // context):
            raise RoleqError(
                f"{self.path}: has {len(tokens):,} tokens, fewer than one window of {context:,}; lower --context."
            )
        if tokens.max() >= config.vocab_size:
            raise RoleqError(f"{source.label}: its tokenizer gives tokens that the model does not have.")
        if self.windows and count < self.windows:
            progress(Note(f"{self.path}: has only {count:,} whole windows of {context:,} tokens."))
        return tokens[: min(count, self.windows or count) * context].view(-1, context)


@dataclass(frozen=True)
class _Subject:
    source: Checkpoint
    tokenizer: Any
    windows: Tensor | None


@dataclass
class _Run:
    text: _Text | None
    tasks: TaskSet | None
    device: torch.device
    progress: Progress
    original: Predictions | None = None

    def prepare(self, model: Source, original: _Subject | None) -> _Subject:
        """All that can be refused without running a model."""
        source = open_source(model)
        model_config(source)
        if (tokenizer := load_tokenizer(source)) is None:
            raise RoleqError(f"{source.label}: has no tokenizer.")
        windows = self.text.cut(source, tokenizer, self.progress) if self.text else None
        if original and original.windows is not None and windows is not None:
            if windows.shape[1] != original.windows.shape[1]:
                raise RoleqError(f"{source.label}: has another context than the original; give --context.")
            if not torch.equal(windows, original.windows):
                raise RoleqError(f"{source.label}: has another tokenizer than the original.")
        return _Subject(source, tokenizer, windows)

    def evaluate(self, subject: _Subject, is_original: bool = False) -> Evaluation:
        source, tokenizer, windows = subject.source, subject.tokenizer, subject.windows
        ran_packed, account = is_faster_packed(source, self.device), account_of(source)
        figures: dict[str, Any] = {}
        if source.is_packed:
            how = "through the packed kernels" if ran_packed else "unpacked, in float32"
            self.progress(Note(f"{source.label}: is run {how}."))
        model = load_packed(source) if ran_packed else load_dense(source, self.device)
        with about(f"{source.label}:"):
            if windows is not None:
                predictions = predict(model, windows, counter(self.progress, f"scoring {source.label}", len(windows)))
                self.original = predictions if is_original else self.original
                figures = {"windows": len(windows), "context": windows.shape[1]} | vars(
                    score(predictions, self.original)
                )
            tasks = self.tasks.run(model, tokenizer, self.progress) if self.tasks else {}
        bits = account.block_bits_per_weight or account.bits_per_weight or account.file_bits_per_weight
        return Evaluation(source.label, account.packed, bits, account.file_bytes, ran_packed, tasks=tasks, **figures)


def evaluate_each(
    models: Sequence[Source],
    *,
    text: Source | None = None,
    windows: int | None = None,
    context: int | None = None,
    tasks: str | Sequence[str] | None = None,
    limit: int | None = None,
    against: Source | None = None,
    device: str | None = None,
    threads: int | None = None,
    progress: Progress = silent,
) -> Iterator[Evaluation | RoleqError]:
    """Each model's scores or its error, with one model in memory at a time; then the original's scores."""
    if text is None and not tasks:
        raise RoleqError("give --text FILE, --tasks NAMES or both, to say what the models are scored on.")
    if any(value is not None and value < least for value, least in ((windows, 1), (context, 2), (limit, 1))):
        raise RoleqError("windows and limit must be at least 1, and context at least 2.")
    content = None if text is None else _Text.read(Path(text), windows, context)
    run = _Run(content, TaskSet(tasks, limit) if tasks else None, choose_device(device), progress)
    with torch_job(threads), announcing_compilation(progress):
        original, subjects = None if against is None else run.prepare(against, None), []
        for model in models:
            try:
                subjects.append(run.prepare(model, original))
            except RoleqError as error:
                yield error
        unlisted = baseline = run.evaluate(original, is_original=True) if original and subjects else None
        for subject in subjects:
            if original and baseline and subject.source.path.samefile(original.source.path):
                unlisted = None
                yield baseline
                continue
            try:
                with os_errors(subject.source.label):
                    result = run.evaluate(subject)
            except RoleqError as error:
                yield error
            else:
                yield result
        if unlisted:
            yield replace(unlisted, listed=False)


def eval(models: Source | Sequence[Source], **options: Any) -> list[Evaluation]:
    """Score one model or several, with the options of `evaluate_each`. The first failure raises."""
    results = []
    for result in evaluate_each([models] if isinstance(models, str | os.PathLike) else models, **options):
        if isinstance(result, RoleqError):
            raise result
        results.append(result)
    return [result for result in results if result.listed]
