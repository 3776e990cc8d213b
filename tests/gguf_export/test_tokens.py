import json
from pathlib import Path

import pytest
from gguf import GGUFReader
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import roleq_cli
from roleq_cli.gguf_export.tokens import BYTE_LEVEL_RULES
from tests.llama_cpp import needs_llama_cpp, token_ids
from tests.tiny_models import CHAT_TEMPLATE, edit_config, save_tiny_model

TEXTS = {
    "English": "It's 1234567 o'clock; they'RE late, aren't they?  Pay $3.50/day...\n\n  CamelCaseWords end\n",
    "code": "def f(x):\n\tif x >= 10_000:  # big/\n        return {'a': [1,2,3]}\r\n\n\n    path = 'a/b/'\n",
    "other scripts": "Привет, мир! 你好，世界。 مرحبا ١٢٣ नमस्ते café ñandú 🙂🎉 ½",
}
TEXT = " ".join(TEXTS.values())
SPECIAL = ["<s>", "</s>", "<unk>"]


def splitter(splits):
    steps, has_own_pattern = [], False
    for split in splits:
        if split.startswith("each digit"):
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        elif not (has_own_pattern := split.startswith("the byte-level")):
            steps.append(pre_tokenizers.Split(Regex(split), "isolated"))
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=has_own_pattern)])


def byte_level(splits, ignore_merges=False):
    """Its merges run across every split, so that a split in the wrong place changes the ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer, alphabet = splitter([]), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=4)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.pre_tokenizer = splitter(splits)
    return tokenizer


def sentence_piece(legacy):
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    special = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator([TEXT[:220]], trainers.BpeTrainer(special_tokens=special, max_token_length=4))
    parts = json.loads(tokenizer.to_str())
    tokenizer = Tokenizer.from_str(json.dumps(parts | {"added_tokens": parts["added_tokens"][: len(SPECIAL)]}))
    if legacy:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def packed_with(tokenizer):
    model = save_tiny_model(Path("m"), vocab_size=1000, num_key_value_heads=4, num_hidden_layers=1)
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": CHAT_TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(model)
    edit_config(model, eos_token_id=[7, 1])
    (model / "generation_config.json").unlink()
    return roleq_cli.quantize(model).output


@needs_llama_cpp
@pytest.mark.parametrize(("rules", "name"), BYTE_LEVEL_RULES.items(), ids=BYTE_LEVEL_RULES.values())
def test_llama_cpp_splits_as_each_byte_level_tokenizer_does(rules, name):
    tokenizer, text = byte_level(*rules), f"<s>user: {TEXT}</s><s>assistant:"
    if name == "tekken":  # builds as old as b9222 split it wrongly at combining marks
        text = text.replace("नमस्ते", "")
    exported = roleq_cli.export(packed_with(tokenizer)).output
    assert GGUFReader(exported).fields["tokenizer.ggml.pre"].contents() == name
    assert token_ids(exported, text) == tokenizer.encode(text).ids


@needs_llama_cpp
@pytest.mark.parametrize("legacy", [True, False])
def test_llama_cpp_splits_as_sentence_piece_does(legacy):
    tokenizer = sentence_piece(legacy)
    assert token_ids(roleq_cli.export(packed_with(tokenizer)).output, TEXT) == tokenizer.encode(TEXT).ids


def test_the_template_and_the_stop_tokens_go_along():
    fields = GGUFReader(roleq_cli.export(packed_with(byte_level(["the byte-level"]))).output).fields
    keys = ("chat_template", "ggml.eos_token_id", "ggml.eot_token_id", "ggml.add_bos_token")
    assert [fields[f"tokenizer.{key}"].contents() for key in keys] == [CHAT_TEMPLATE, 1, 7, False]


@pytest.mark.parametrize("change", ["pattern", "normalizer"])
def test_other_rules_are_refused(roleq, change):
    tokenizer = byte_level([r"\w+" if change == "pattern" else "the byte-level"])
    tokenizer.normalizer = normalizers.Lowercase() if change == "normalizer" else None
    roleq("export", packed_with(tokenizer)).refused("m.roleq", "tokenizer's rules")
