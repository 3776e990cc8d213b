"""`generate`: a model's reply to a prompt, or its part in a conversation."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from roleq_cli.checkpoint.json_text import is_text
from roleq_cli.checkpoint.sources import Source, open_source
from roleq_cli.errors import PromptError, RoleqError, os_errors
from roleq_cli.progress import Note, Progress, silent
from roleq_cli.runtime.decoder import lean_decoder
from roleq_cli.runtime.defaults import DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE
from roleq_cli.runtime.engine import Engine
from roleq_cli.runtime.sampling import sample
from roleq_cli.runtime.vocabulary import Message, TextStream, Vocabulary
from roleq_cli.ternary.kernels.compiling import announcing_compilation
lazy from roleq_cli.runtime.stock_engine import StockEngine

MAX_PROMPT_CHARACTERS = 10_000_000


@dataclass(frozen=True)
class Generation:
    """`stop_reason` is "stop token", "max tokens" or "context". A stop token is not counted as new."""

    text: str
    prompt_tokens: int
    new_tokens: int
    stop_reason: str
    engine: str
    prompt_seconds: float
    tokens_per_second: float | None


class Chat:
    """A loaded model and a conversation with it. `messages` may be edited between replies."""

    def __init__(
        self, model: Source, *, seed: int = 42, threads: int | None = None, progress: Progress = silent
    ) -> None:
        self._source, self._threads, self._progress = open_source(model), threads, progress
        if (config := self._source.config) is None:
            raise RoleqError(f"{self._source.label}: is not a model folder with a config.json.")
        self._vocabulary, self._random = Vocabulary(self._source), np.random.default_rng(seed)
        lengths = (config.get(key) for key in ("max_position_embeddings", "n_positions"))
        self.context: float = next((length for length in lengths if type(length) is int), float("inf"))
        self.messages: list[Message] = []

    @cached_property
    def engine(self) -> Engine:
        """Loaded on first use, so that a prompt that is too long is refused at once."""
        with os_errors(self._source.label), announcing_compilation(self._progress):
            if decoder := lean_decoder(self._source, self._threads):
                decoder.logits([0])  # so that loading or compiling its kernels is not timed as the prompt
                return decoder
            return StockEngine(self._source, self._threads)

    def _prompt_tokens(self, messages: list[Message], room: float) -> list[int]:
        """Drops the oldest exchanges from `messages`, for as long as they leave the reply too little room."""
        if len(prompt := messages[-1]["content"]) > MAX_PROMPT_CHARACTERS:
            raise PromptError(f"the prompt is longer than the limit of {MAX_PROMPT_CHARACTERS:,} characters.")
        if not is_text(prompt):
            raise PromptError("the prompt is not text in UTF-8.")
        if not prompt or not (tokens := self._vocabulary.encode(messages)):
            raise PromptError("the prompt is empty.")
        oldest = int(messages[0]["role"] == "system")
        while len(tokens) + room > self.context and len(messages) > oldest + 2:
            self._progress(Note("the conversation has filled the context, so its oldest turns are forgotten."))
            del messages[oldest : oldest + 2]
            tokens = self._vocabulary.encode(messages)
        if len(tokens) > self.context:
            lengths = f"the prompt has {len(tokens):,} tokens, and the model's context is {self.context:,}"
            raise PromptError(f"{self._source.label}: {lengths}.")
        return tokens

    def _continue(self, tokens: list[int], temperature: float) -> Iterator[int]:
        tokens = list(tokens)
        while len(tokens) <= self.context:
            tokens.append(sample(self.engine.logits(tokens), temperature, self._random))
            yield tokens[-1]

    def reply(
        self,
        prompt: str,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = DEFAULT_TEMPERATURE,
        ignore_eos: bool = False,
        on_text: Callable[[str], object] = lambda text: None,
    ) -> Generation:
        """Add the prompt and its reply to the conversation. `on_text` gets the reply as it is written."""
        if max_tokens < 1:
            raise RoleqError(f"--max-tokens must be at least 1, not {max_tokens}.")
        if not 0 <= temperature < float("inf"):
            raise RoleqError(f"--temperature must be finite and at least 0, not {temperature}.")
        messages = [*self.messages, {"role": "user", "content": prompt}]
        tokens, engine, reason = (
            self._prompt_tokens(messages, min(max_tokens, self.context / 4)),
            self.engine,
            "context",
        )
        # A first token can decode differently on its own, so a text that runs on is decoded behind its prompt.
        before = [] if self._vocabulary.template else tokens
        stream, pieces, times = TextStream(self._vocabulary.tokenizer, before), [], [time.perf_counter()]
        with announcing_compilation(self._progress):
            for token in self._continue(tokens, temperature):
                times.append(time.perf_counter())
                if token in self._vocabulary.stops and not ignore_eos:
                    reason = "stop token"
                    break
                pieces.append(stream.add(token))
                on_text(pieces[-1])
                if len(pieces) == max_tokens:
                    reason = "max tokens"
                    break
        self.messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]
        rate = (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else None
        return Generation("".join(pieces), len(tokens), len(pieces), reason, engine.name, times[1] - times[0], rate)


def generate(
    model: Source,
    prompt: str,
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    temperature: float = DEFAULT_TEMPERATURE,
    ignore_eos: bool = False,
    seed: int = 42,
    threads: int | None = None,
    on_text: Callable[[str], object] = lambda text: None,
    progress: Progress = silent,
) -> Generation:
    """One reply, through the chat template if the model has one. `Chat` keeps the model loaded for more."""
    chat = Chat(model, seed=seed, threads=threads, progress=progress)
    return chat.reply(prompt, max_tokens=max_tokens, temperature=temperature, ignore_eos=ignore_eos, on_text=on_text)
