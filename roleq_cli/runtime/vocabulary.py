"""A model's tokenizer, chat template and stop tokens, read without transformers."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from tokenizers import Tokenizer

from roleq_cli.checkpoint.model_folder import read_json
from roleq_cli.checkpoint.sources import Checkpoint
from roleq_cli.errors import RoleqError, library_errors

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


class Vocabulary:
    def __init__(self, source: Checkpoint) -> None:
        self._label = source.label
        with library_errors(f"{source.label}: its tokenizer does not load"):
            if (source.path / "tokenizer.json").exists():
                self.tokenizer = Tokenizer.from_file(str(source.path / "tokenizer.json"))
            else:
                from roleq_cli.runtime.skeleton import load_tokenizer

                if (stock := load_tokenizer(source)) is None:
                    raise RoleqError(f"{source.label}: has no tokenizer.")
                self.tokenizer = stock.backend_tokenizer
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()
            settings = _settings(source, "special_tokens_map.json") | _settings(source, "tokenizer_config.json")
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
        from jinja2.sandbox import ImmutableSandboxedEnvironment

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
