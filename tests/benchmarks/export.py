"""`export` of a model from `convert --target gguf`: its time and memory, and how llama.cpp then runs it.

LLAMA_CPP names llama.cpp's folder of programs.
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
from gguf import GGUFReader, dequantize
from tokenizers import Tokenizer
from torch import nn
from transformers import AutoTokenizer

from roleq_cli.checkpoint.dense_reader import float_values
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.evaluation.scoring import predict, score
from roleq_cli.runtime.loading import load_dense
from tests.benchmarks.conversion import QUESTIONS
from tests.benchmarks.harness import ROLEQ, median_run, peer, record, target
from tests.gguf_export.test_tokens import TEXTS
from tests.llama_cpp import log_chances, run_llama, token_ids


def cost_of_ends(model, dense, exported, windows):
    """How much the rounding of the embedding and the head alone raises the perplexity. Changes `dense`."""

    def perplexity():
        return score(predict(dense, windows, lambda done: None), None).perplexity

    tensors, width = {tensor.name: tensor for tensor in GGUFReader(exported).tensors}, dense.config.hidden_size
    embedding, head = (
        torch.from_numpy(dequantize(tensors[name].data, tensors[name].tensor_type)[:, :width])
        for name in ("token_embd.weight", "output.weight")
    )
    before, packed = perplexity(), open_source(model).packed
    if packed.rotation_tensor:  # which the unpacked model has undone, and the exported head has taken in
        rotation = torch.from_numpy(float_values(packed.rotation_tensor))
        embedding, head = embedding @ rotation.T, head @ rotation.T
        dense.model.norm.weight.data.fill_(1)
    dense.model.embed_tokens.weight, dense.lm_head.weight = nn.Parameter(embedding), nn.Parameter(head)
    return target(perplexity() / before - 1, at_most=0.01)


def in_llama_cpp(model, exported, text, context, windows):
    tokenizer = AutoTokenizer.from_pretrained(model)
    turns = [{"role": "user", "content": QUESTIONS[0]}, {"role": "assistant", "content": "Paris."}]
    samples = TEXTS | {"chat": tokenizer.apply_chat_template(turns, tokenize=False), "WikiText-2": text}
    ids, rules = {s: token_ids(exported, s) for s in samples.values()}, Tokenizer.from_file(f"{model}/tokenizer.json")
    figures = {
        "same_ids": {kind: ids[s] == tokenizer(s).input_ids for kind, s in samples.items()},
        "same_ids_as_tokenizer.json": {kind: ids[s] == rules.encode(s).ids for kind, s in samples.items()},
    }
    tokens, theirs = map(torch.from_numpy, log_chances(exported, text, context, windows))
    dense, labels = load_dense(open_source(model), torch.device("cpu")), tokens[:, context // 2 + 1 :, None]
    with torch.no_grad():
        ours = torch.cat([dense(row[None]).logits[:, context // 2 : -1].log_softmax(2) for row in tokens])
    ours = ours.clamp_min(ours.amax(2, keepdim=True) - 16)  # as llama.cpp saves them
    unpacked, found = (math.exp(-side.gather(2, labels).mean()) for side in (ours, theirs))
    figures |= {"scored_tokens": labels.numel(), "perplexity_unpacked": unpacked, "perplexity": found}
    figures["difference"] = target(abs(found / unpacked - 1), at_most=0.02)
    figures["cost of the ends"] = cost_of_ends(model, dense, exported, tokens.long())
    chat = ("--jinja", "-cnv", "-st", "--no-display-prompt", "--seed", 42, "-t", 2, "-c", 1024, "-n", 500)
    figures["answers"] = {q: run_llama("llama-completion", exported, *chat, "-p", q).strip() for q in QUESTIONS}
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--windows", type=int, default=8)
    options, figures = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder) / "model.gguf"
        for kind in ("tq1_0", "tq2_0"):
            used = median_run(*ROLEQ, "export", options.model, "-o", exported, "--type", kind, "--force", runs=1)
            figures[kind] = {
                "seconds": target(used["seconds"], at_most=20),
                "MiB": target(used["peak_mib"], at_most=2048),
            }
            figures[kind]["file_bytes"] = exported.stat().st_size
        if peer("LLAMA_CPP", "llama-perplexity"):
            text = options.text.read_text("utf-8")[:100_000]
            figures |= in_llama_cpp(options.model, exported, text, options.context, options.windows)
    record(f"export/{options.model.name}", figures, seeds=[42])


if __name__ == "__main__":
    main()
