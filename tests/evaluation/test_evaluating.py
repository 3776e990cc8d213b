import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, trainers

import roleq_cli
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.evaluation import tasks
from roleq_cli.evaluation.evaluating import _Text
from tests.conversions import convert
from tests.tiny_models import CONTEXT, byte_tokenizer, save_tiny_model, sentences, stock_logits

TEXT = "\n".join(sentences(4))
TASK = """task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: elsewhere/questions.jsonl}}}}
test_split: test
output_type: multiple_choice
doc_to_text: query
doc_to_choice: choices
doc_to_target: {target}
metric_list: [{{metric: acc, aggregation: mean, higher_is_better: true}}]
"""


@pytest.fixture
def text():
    Path("text.txt").write_text(TEXT, "utf-8")
    return "text.txt"


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "gpt2"])
def test_scores_are_those_that_stock_transformers_gives(roleq, tmp_path, text, family):
    convert(save_tiny_model(tmp_path / "m", family))
    found = roleq("eval", "out", "--against", "m", "--text", text, "--windows", 5, "--json").json
    (ours,), original = found["models"], found["original"]
    windows = torch.tensor(byte_tokenizer()(TEXT).input_ids[: 5 * CONTEXT]).view(5, CONTEXT)
    unpacked = roleq_cli.unpack("out", dtype="float32").output
    got, wanted = (stock_logits(folder, windows)[:, :-1].log_softmax(-1) for folder in (unpacked, "m"))
    for result, chances in ((ours, got), (original, wanted)):
        assert result["perplexity"] == pytest.approx(
            float((-chances.gather(2, windows[:, 1:, None]).mean()).exp()), rel=1e-4
        )
    assert ours["kl_divergence"] == pytest.approx(float((wanted.exp() * (wanted - got)).sum(-1).mean()), rel=1e-3)
    assert ours["top_token_agreement"] == pytest.approx(float((wanted.argmax(-1) == got.argmax(-1)).float().mean()))
    assert (ours["file_bytes"], round(ours["bits_per_weight"], 1)) == (
        Path("out/model.safetensors").stat().st_size,
        2.8,
    )


def test_text_scores_alike_however_it_is_saved(tmp_path, text):
    Path("windows.txt").write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n")).encode())
    save_tiny_model(tmp_path / "m")
    assert roleq_cli.eval("m", text="windows.txt") == roleq_cli.eval(["m"], text=text)


def test_what_cannot_be_scored_is_refused_and_the_rest_goes_on(roleq, tmp_path, text):
    save_tiny_model(tmp_path / "m")
    roleq("eval", "m").refused("--text")
    roleq("eval", "m", "--text", text, "--context", 64).refused("context of 32")
    roleq(
        "eval", save_tiny_model(tmp_path / "n", max_position_embeddings=16), "--against", "m", "--text", text
    ).refused("another context")
    Path("short.txt").write_text("short")
    roleq("eval", "m", "--text", "short.txt").refused("5 tokens")
    weights = roleq_cli.quantize("m").output / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\xff")
    ran = roleq("eval", "m.roleq", "m", "--text", text)
    ran.refused("checksum")
    assert "Perplexity" in ran.out
    save_file(
        {k: v.clone() for k, v in load_file("m/model.safetensors").items() if "up_proj" not in k}, "m/model.safetensors"
    )
    roleq("eval", "m", "--text", text).refused("up_proj")


def test_tasks_come_from_a_folder_with_standard_errors(roleq, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    tokenizer, folder, right = byte_tokenizer(), Path("tasks"), []
    save_tiny_model(tmp_path / "m")
    folder.mkdir()
    with (folder / "questions.jsonl").open("w") as file:
        for query in ("ab", "cd", "efg", "hi", "jkl", "mn", "op", "qr", "st"):
            logits = stock_logits("m", torch.tensor([tokenizer(f"{query} ").input_ids]))[0, -1]
            best = int(logits[tokenizer("xy").input_ids].argmax())
            right.append(len(query) == 2)
            answer = best if right[-1] else 1 - best
            print(json.dumps({"query": query, "choices": ["x", "y"], "answer": answer, "best": best}), file=file)
    for name, target in (("some", "answer"), ("every", "best")):
        (folder / f"{name}.yaml").write_text(TASK.format(name=name, target=target))
    scores = roleq("eval", "m", "--tasks", folder, "--json").json["models"][0]["tasks"]
    assert [scores[name]["value"] for name in ("some", "every", "mean")] == pytest.approx([7 / 9, 1, 8 / 9])
    assert scores["some"]["standard_error"] == pytest.approx(float(torch.tensor(right).float().std() / 3))
    assert "100.0 ± 0.0" in roleq("eval", "m", "--tasks", "tasks,every", "--limit", 3).out


def test_without_the_harness_the_install_command_is_given(roleq, monkeypatch):
    monkeypatch.setattr(tasks, "find_spec", lambda name: None)
    roleq("eval", "m", "--tasks", "standard").refused("pip install")


@pytest.mark.parametrize("vocabulary", [100, 20_000])
def test_a_few_windows_take_only_the_start_of_a_text_and_get_the_same_tokens(tmp_path, vocabulary):
    trained, content, read = Tokenizer(models.BPE()), "\n".join(sentences(200) * 100), []
    trained.train_from_iterator(sentences(200), trainers.BpeTrainer(vocab_size=vocabulary, initial_alphabet=["\n"]))
    whole = trained.encode(content).ids

    def tokenizer(text):
        read.append(len(text))
        return SimpleNamespace(input_ids=[token % 256 for token in trained.encode(text).ids])

    windows = _Text(Path("text.txt"), content, 3, 32).cut(
        open_source(save_tiny_model(tmp_path / "m")), tokenizer, print
    )
    assert windows.flatten().tolist() == [token % 256 for token in whole[:96]]
    assert sum(read) < len(content) / 5
