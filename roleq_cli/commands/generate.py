"""`roleq generate`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from roleq_cli.commands.options import Json, Seed, Threads
from roleq_cli.commands.outcome import reporting
from roleq_cli.commands.terminal import tell, write
from roleq_cli.errors import PromptError, RoleqError
from roleq_cli.progress import Note, Progress
from roleq_cli.runtime.defaults import DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE
lazy from roleq_cli.runtime.generating import MAX_PROMPT_CHARACTERS, Chat, Generation


class _ReaderGone(Exception):
    """No one takes the text any more, so there is no point in writing it."""


def _stream(text: str) -> None:
    """A model's control characters must not drive the terminal."""
    if sys.stdout.isatty():
        text = "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
    if not write(sys.stdout, text):
        raise _ReaderGone


def _piped_prompt(limit: int) -> str:
    try:
        return sys.stdin.buffer.read(4 * limit + 4).decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeError:
        raise RoleqError(f"standard input is not text in UTF-8 of at most {limit:,} characters.") from None


def _typed_prompts() -> Iterator[str]:
    tell("note", "type a message and press Enter; Ctrl-D ends the conversation.")
    while write(sys.stderr, "> ") and (line := sys.stdin.readline()):
        if line.strip():
            yield line.rstrip("\n")
    write(sys.stderr, "\n")


def _tell_ending(reply: Generation, progress: Progress) -> None:
    rate = f", {reply.tokens_per_second:.1f} tokens a second" if reply.tokens_per_second else ""
    tell(
        "speed",
        f"{reply.prompt_tokens:,} prompt tokens in {reply.prompt_seconds:.2f} s; {reply.new_tokens:,} new{rate}",
    )
    if reply.stop_reason != "stop token":
        progress(Note("the context is full." if reply.stop_reason == "context" else "the reply reached --max-tokens."))


def generate(
    model: Annotated[str, Argument(metavar="MODEL", help="A packed or ordinary model.")],
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="The text.", show_default="standard input, or a conversation")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="The most tokens in a reply.")] = DEFAULT_MAX_TOKENS,
    temperature: Annotated[
        float, Option(min=0, metavar="T", help="0 always takes the likeliest token.")
    ] = DEFAULT_TEMPERATURE,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the stop tokens.")] = False,
    seed: Seed = 42,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Run a model as it is stored."""
    with reporting(as_json) as outcome, suppress(_ReaderGone):
        converses = prompt is None and sys.stdin.isatty()
        if converses and as_json:
            raise RoleqError("--json needs a prompt, as an argument or on standard input.")
        chat = Chat(model, seed=seed, threads=threads, progress=outcome.progress)
        for text in (
            _typed_prompts() if converses else [_piped_prompt(MAX_PROMPT_CHARACTERS) if prompt is None else prompt]
        ):
            outcome.document["notes"].clear()  # a note is told once, but each turn of a conversation has its own
            on_text = (lambda text: None) if as_json else _stream
            try:
                reply = chat.reply(
                    text, max_tokens=max_tokens, temperature=temperature, ignore_eos=ignore_eos, on_text=on_text
                )
            except PromptError as error:
                if not converses:
                    raise
                tell("error", error)
                continue
            on_text("\n")
            _tell_ending(reply, outcome.progress)
            outcome.document |= vars(reply)
