"""A model's tokenizer, chat template and stop tokens, read without transformers."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from tokenizers import AddedToken, Tokenizer
from tokenizers.decoders import DecodeStream
lazy from jinja2.sandbox import ImmutableSandboxedEnvironment

from roleq_cli.checkpoint.model_folder import read_json
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.errors import RoleqError, library_errors
lazy from roleq_cli.runtime.stock_parts import load_tokenizer

Message = Mapping[str, str]


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _settings(source: Checkpoint, name: str) -> dict[str, Any]:
    return read_json(source.path / name) if (source.path / name).exists() else {}


def _chat_template(source: Checkpoint, settings: dict[str, Any]) -> str | None:
    if (path := source.path / "chat_template.jinja").exists():
        return path.read_text("utf-8-sig")
    template = settings.get("chat_template")
    return (
        {named["name"]: named["template"] for named in template}.get("default")
        if isinstance(template, list)
        else template
    )


def _add_listed_tokens(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """A fine-tuned model may list its chat tokens only in the config."""
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if token["content"] not in known:
            tokenizer.add_tokens([AddedToken(**token)])


class TextStream:
    """The text that each new token adds, after the tokens `before`."""

    def __init__(self, tokenizer: Tokenizer, before: list[int]) -> None:
        self._tokenizer, self._stream = tokenizer, DecodeStream(before, skip_special_tokens=True)

    def add(self, token: int) -> str:
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception:  # of no class: a stray byte has spoilt a run of bytes, some of which were given out
            self._stream = DecodeStream([], skip_special_tokens=True)
            return "\ufffd" + (self._stream.step(self._tokenizer, token) or "")


class Vocabulary:
    def __init__(self, source: Checkpoint) -> None:
        self._label = source.label
        with library_errors(f"{source.label}: its tokenizer does not load"):
            settings, older = (_settings(source, f"{name}.json") for name in ("tokenizer_config", "special_tokens_map"))
            settings = older | settings if "added_tokens_decoder" in settings else settings | older
            has_file = (source.path / "tokenizer.json").exists()
            if not (has_file and {"bos_token", "eos_token"} <= settings.keys()):  # the rest is in transformers' code
                if (stock := load_tokenizer(source)) is None:
                    raise RoleqError(f"{source.label}: has no tokenizer.")
                settings = stock.special_tokens_map | settings
            self.tokenizer = (
                Tokenizer.from_file(str(source.path / "tokenizer.json")) if has_file else stock.backend_tokenizer
            )
            _add_listed_tokens(self.tokenizer, settings)
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()
            self.template = _chat_template(source, settings)
            named = {key: value for key, value in settings.items() if key.endswith("_token")}
            self.special = {
                key: value["content"] if isinstance(value, dict) else value
                for key, value in named.items()
                if isinstance(value, dict | str)
            }
            stops = [
                config.get("eos_token_id")
                for config in (_settings(source, "generation_config.json"), source.config or {})
            ]
            stops.append(self.tokenizer.token_to_id(self.special["eos_token"]) if "eos_token" in self.special else None)
            self.stops = {token for stop in stops for token in (stop if isinstance(stop, list) else [stop])} - {None}

    def _render(self, template: str, messages: Sequence[Message]) -> str:
        """In a sandbox, with what transformers gives a template."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        functions = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        # transformers' own tags only mark the assistant's words for training.
        template = re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", template)
        given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        return environment.from_string(template).render(**given, **functions, **self.special)

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The prompt for the next reply. Without a template, the messages' texts run on."""
        with library_errors(f"{self._label}: its chat template or tokenizer fails on this prompt"):
            text = self._render(self.template, messages) if self.template else "".join(m["content"] for m in messages)
            return self.tokenizer.encode(text, add_special_tokens=not self.template).ids
