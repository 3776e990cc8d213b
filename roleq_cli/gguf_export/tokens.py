"""A tokenizer as llama.cpp takes it. llama.cpp has the splitting rules built in, so ours must be one of them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType

from roleq_cli.errors import RoleqError
from roleq_cli.runtime.vocabulary import Vocabulary

_GPT2 = "the byte-level pre-tokenizer's own pattern"
_DIGITS = "each digit apart"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_QWEN2 = _WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES

# llama.cpp's name for a sequence of splits, and for whether a word that is a token skips the merges.
BYTE_LEVEL_RULES: dict[tuple[tuple[str | None, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGITS, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}
_SPACE = "▁"
_IDLE_MERGE = ("一", "一")  # llama.cpp wants at least one, and no byte stands for these

Step = dict[str, Any]


def _steps(stage: Step | None, key: str) -> list[Step]:
    if stage is None:
        return []
    return [step for inner in stage[key] for step in _steps(inner, key)] if stage["type"] == "Sequence" else [stage]


def _splits(step: Step) -> list[str | None]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGITS]
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
            return [pattern]
    return [None]


def _space_prefix(normalizers: list[Step], splitters: list[Step]) -> bool | None:
    """Whether a SentencePiece tokenizer puts a space before the text. None if it does more than mark spaces."""
    marking = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    if not splitters and normalizers in ([marking], [{"type": "Prepend", "prepend": _SPACE}, marking]):
        return len(normalizers) == 2
    match normalizers, splitters:
        case [], [{"type": "Metaspace", "split": False, "prepend_scheme": scheme} as step]:
            return scheme != "never" if step["replacement"] == _SPACE else None
    return None


@dataclass(frozen=True)
class Tokens:
    """`rules` is None for SentencePiece."""

    vocabulary: Vocabulary
    merges: list[tuple[str, str]]
    rules: str | None
    space_prefix: bool = False

    @staticmethod
    def of(vocabulary: Vocabulary, rows: int) -> Tokens:
        """Refuses a tokenizer that llama.cpp would run differently. `rows` is the embedding's length."""
        if max(vocabulary.tokenizer.get_vocab().values()) >= rows:
            raise RoleqError(f"its tokenizer has more tokens than the {rows:,} of its embedding.")
        parts = json.loads(vocabulary.tokenizer.to_str())
        model, normalizers = parts["model"], _steps(parts["normalizer"], "normalizers")
        splitters = _steps(parts["pre_tokenizer"], "pretokenizers")
        if model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"]):
            merges = [tuple(merge) for merge in model["merges"]]
            splits = tuple(split for step in splitters for split in _splits(step))
            rules = BYTE_LEVEL_RULES.get((splits, model["ignore_merges"]))
            if rules and splitters[-1]["type"] == "ByteLevel" and normalizers in ([], [{"type": "NFC"}]):
                return Tokens(vocabulary, merges, rules)
            if model["byte_fallback"] and (prefix := _space_prefix(normalizers, splitters)) is not None:
                return Tokens(vocabulary, merges, None, prefix)
        known = ", ".join(BYTE_LEVEL_RULES.values())
        raise RoleqError(f"its tokenizer's rules are none that roleq can name to llama.cpp (SentencePiece, {known}).")

    def _write_list(self, writer: GGUFWriter, rows: int) -> None:
        tokenizer = self.vocabulary.tokenizer
        texts, kinds = [f"[PAD{index}]" for index in range(rows)], [TokenType.UNUSED] * rows
        bytes_ = set() if self.rules else {f"<0x{byte:02X}>" for byte in range(256)}
        for text, index in tokenizer.get_vocab().items():
            texts[index], kinds[index] = text, TokenType.BYTE if text in bytes_ else TokenType.NORMAL
        for index, added in tokenizer.get_added_tokens_decoder().items():
            kinds[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        writer.add_token_list(texts)
        writer.add_token_types(kinds)
        if self.rules:
            writer.add_token_merges([" ".join(merge) for merge in self.merges or [_IDLE_MERGE]])
        else:  # llama.cpp first joins the pair whose result scores highest
            ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks.get(text, len(self.merges))) for text in texts])

    def _write_special(self, writer: GGUFWriter, rows: int) -> None:
        vocabulary, tokenizer = self.vocabulary, self.vocabulary.tokenizer
        named = {key: tokenizer.token_to_id(text) for key, text in vocabulary.special.items()}
        sample = tokenizer.encode("a")
        opens, closes = (bool(sample.special_tokens_mask[end]) for end in (0, -1))
        writer.add_add_bos_token(opens)
        writer.add_add_eos_token(closes)
        stops = [token for token in vocabulary.stops if type(token) is int and 0 <= token < rows]
        stops.sort(key=lambda token: (token != named.get("eos_token"), token))
        stop_keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        ids: dict[Callable[[int], None], int | None] = dict(zip(stop_keys, stops, strict=False))
        ids[writer.add_bos_token_id] = sample.ids[0] if opens else named.get("bos_token")
        ids |= {writer.add_unk_token_id: named.get("unk_token"), writer.add_pad_token_id: named.get("pad_token")}
        for add, token in ids.items():
            if token is not None:
                add(token)

    def write(self, writer: GGUFWriter, rows: int) -> None:
        writer.add_tokenizer_model("gpt2" if self.rules else "llama")
        writer.add_tokenizer_pre(self.rules or "default")
        writer.add_add_space_prefix(self.space_prefix)
        self._write_list(writer, rows)
        self._write_special(writer, rows)
        if self.vocabulary.template:
            writer.add_chat_template(self.vocabulary.template)
