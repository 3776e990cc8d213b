"""Zero-shot tasks through lm-evaluation-harness."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy from lm_eval import evaluate
lazy from lm_eval.models.huggingface import HFLM
lazy from lm_eval.tasks import TaskManager

from roleq_cli.errors import RoleqError, library_errors
from roleq_cli.progress import Progress, Step

STANDARD = ("arc_easy", "arc_challenge", "boolq", "hellaswag", "lambada_openai", "piqa", "winogrande", "mmlu")
MEAN = "mean"
_PREFERRED_METRICS = ("acc_norm", "acc")
_BATCH = 8


@dataclass(frozen=True)
class TaskScore:
    metric: str
    value: float
    standard_error: float | None

    def __str__(self) -> str:
        factor = 100 if self.metric.startswith("acc") else 1
        spread = "" if self.standard_error is None else f" ± {factor * self.standard_error:.1f}"
        return f"{factor * self.value:.1f}{spread}"


@contextmanager
def _harness(subject: str) -> Iterator[None]:
    """The harness prints, logs and draws bars of its own."""
    with open(os.devnull, "w", encoding="utf-8") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):  # noqa: PTH123
        logging.disable(logging.WARNING)
        try:
            with library_errors(subject):
                yield
        finally:
            logging.disable(logging.NOTSET)


def _with_data_beside(entry: Any) -> Any:
    """The harness looks for a task's data from the current folder. Failing that, it lies beside the task."""
    options = (entry.cfg or {}).get("dataset_kwargs") or {}
    if not isinstance(files := options.get("data_files"), dict):
        return entry.name
    beside = {split: entry.yaml_path.parent / Path(str(name)).name for split, name in files.items()}
    moved = {
        split: str(path) for split, path in beside.items() if path.exists() and not Path(str(files[split])).exists()
    }
    return entry.cfg | {"dataset_kwargs": options | {"data_files": files | moved}} if moved else entry.name


def _score(figures: dict[str, Any]) -> TaskScore | None:
    metrics = {key.partition(",")[0]: key for key in figures if "," in key and "_stderr" not in key}
    if (metric := next((name for name in (*_PREFERRED_METRICS, *metrics) if name in metrics), None)) is None:
        return None
    error = figures.get(metrics[metric].replace(",", "_stderr,", 1))
    return TaskScore(
        metric,
        float(figures[metrics[metric]]),
        float(error) if isinstance(error, float) and math.isfinite(error) else None,
    )


class TaskSet:
    """Tasks by name, `standard`, or folders. A folder gives all its tasks, unless some of them are named."""

    def __init__(self, tasks: str | Sequence[str], limit: int | None) -> None:
        if find_spec("lm_eval") is None:
            raise RoleqError('--tasks needs lm-evaluation-harness; install it with `pip install "lm_eval[hf]"`.')
        words = [word.strip() for word in (tasks.split(",") if isinstance(tasks, str) else map(str, tasks))]
        folders = [word for word in words if word and Path(word).is_dir()]
        names = [
            name
            for word in words
            if word and word not in folders
            for name in (STANDARD if word == "standard" else [word])
        ]
        with _harness("--tasks: they do not load"):
            self._manager = local = TaskManager(include_path=folders, include_defaults=False)
            if not set(names) & set(local.all_tasks):
                names += local.all_subtasks
            if not set(names) <= set(local.all_tasks):
                self._manager = TaskManager(include_path=folders)
            if unknown := [name for name in names if name not in self._manager.all_tasks] or ([] if names else words):
                raise RoleqError(f"--tasks: {unknown[0]!r} is neither a task nor a folder of tasks.")
            entries = [self._manager.task_index[name] for name in dict.fromkeys(names)]
            self._loaded = [self._manager.load([_with_data_beside(entry)]) for entry in entries]
        self._limit = limit

    def run(self, model: Any, tokenizer: Any, progress: Progress) -> dict[str, TaskScore]:
        """Each task's normalised accuracy or else its first metric, and the mean of the accuracies."""
        scores: dict[str, TaskScore] = {}
        for done, tasks in enumerate(self._loaded):
            progress(Step("running tasks", done, len(self._loaded)))
            with _harness("fails on a task"):
                subject = HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=_BATCH)
                results = evaluate(subject, tasks, limit=self._limit, bootstrap_iters=1000, log_samples=False)[
                    "results"
                ]
            inner = {name for names in tasks["group_map"].values() for name in names}
            outer = {name: found for name in results if name not in inner and (found := _score(results[name]))}
            scores |= outer or {name: found for name in results if (found := _score(results[name]))}
        if len(accuracies := [score for score in scores.values() if score.metric in _PREFERRED_METRICS]) > 1:
            errors = [score.standard_error for score in accuracies if score.standard_error is not None]
            spread = math.hypot(*errors) / len(errors) if len(errors) == len(accuracies) else None
            scores[MEAN] = TaskScore("acc", sum(score.value for score in accuracies) / len(accuracies), spread)
        return scores
