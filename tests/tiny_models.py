"""Tiny random models of every family, with gains and biases away from their defaults."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 260
CONTEXT = 32
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_TOKENS = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}
_GEMMA = {"head_dim": 16, "sliding_window": 8, "query_pre_attn_scalar": 20}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gemma": {"head_dim": 16},
    "gemma2": _GEMMA | {"final_logit_softcapping": 5.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"original_max_position_embeddings": CONTEXT},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT},
}


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template, **names)


def save_tiny_model(folder, family="llama", *, dtype=torch.float32, saving=None, edit=None, **changes):
    torch.manual_seed(42)
    settings = ({} if family == "gpt2" else _COMMON) | _TOKENS | FAMILIES[family] | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
        if edit:
            edit(model)
    model.to(dtype).save_pretrained(folder, **saving or {})
    byte_tokenizer().save_pretrained(folder)
    return folder


def stock_logits(folder, tokens):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.no_grad():
        return model(tokens).logits


def some_tokens(rows=2, length=CONTEXT):
    return torch.randint(256, (rows, length), generator=torch.Generator().manual_seed(1))


def relative_difference(ours, theirs):
    return float((ours - theirs).detach().norm() / theirs.norm())


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def sentences(count):
    generator = random.Random(7)
    words = ["".join(generator.choices("abcdefghijklmnopqrstuvwxyzéñ", k=generator.randint(2, 8))) for _ in range(300)]
    return [" ".join(generator.choices(words, k=12)).capitalize() + "." for _ in range(count)]
