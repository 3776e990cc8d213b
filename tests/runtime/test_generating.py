import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, AutoTokenizer

import roleq_cli
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.runtime.sampling import sample
from roleq_cli.runtime.vocabulary import TextStream, Vocabulary
from tests.conversions import convert
from tests.tiny_models import byte_tokenizer, save_tiny_model


@pytest.fixture
def model(tmp_path):
    return convert(save_tiny_model(tmp_path / "m", max_position_embeddings=96), skip="distillation").output


def test_an_ordinary_model_writes_what_transformers_does(roleq, tmp_path):
    save_tiny_model(tmp_path / "m", "gemma2")
    prompt = byte_tokenizer().apply_chat_template(
        [{"role": "user", "content": "hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = AutoModelForCausalLM.from_pretrained("m").generate(**prompt, max_new_tokens=8)[0]
    reply = roleq("generate", "m", "hi", "--temperature", 0, "--max-tokens", 8, "--json").json
    assert (reply["prompt_tokens"], reply["new_tokens"], reply["engine"]) == (len(tokens) - 8, 8, "transformers")
    assert reply["notes"] == ["the reply reached --max-tokens."]
    assert reply["text"] == byte_tokenizer().decode(tokens[-8:], skip_special_tokens=True).rstrip("\ufffd")


def test_a_packed_mixture_runs_through_transformers(tmp_path):
    reply = roleq_cli.generate(convert(save_tiny_model(tmp_path / "m", "mixtral")).output, "a", ignore_eos=True)
    assert (reply.engine, reply.stop_reason, reply.prompt_tokens + reply.new_tokens) == ("transformers", "context", 33)


def test_the_lean_decoder_streams_without_torch_and_reports_its_speed(model):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "roleq_cli",
        "generate",
        model,
        "--max-tokens",
        "9",
        "--ignore-eos",
    ]
    ran = subprocess.run(command, input=b"\xef\xbb\xbfhi\r\n", capture_output=True, check=True)
    assert ran.stdout.decode() == roleq_cli.generate(model, "hi", max_tokens=9, ignore_eos=True).text + "\n"
    assert not {line.rpartition(b"|")[2].strip() for line in ran.stderr.splitlines()} & {b"torch", b"transformers"}
    assert b"tokens a second" in ran.stderr


def test_a_seed_gives_the_same_text_at_any_thread_count(model):
    texts = [
        roleq_cli.generate(model, "hi", seed=seed, threads=n, ignore_eos=True).text
        for seed, n in ((1, 1), (1, 2), (2, 2))
    ]
    assert texts[0] == texts[1] != texts[2]


def test_it_stops_at_any_of_the_stop_tokens(model):
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(260))}))
    stopped, going = (roleq_cli.generate(model, "hi", max_tokens=5, ignore_eos=ignore) for ignore in (False, True))
    assert (stopped.text, stopped.new_tokens, stopped.stop_reason, going.new_tokens) == ("", 0, "stop token", 5)


def test_a_terminal_gets_a_conversation_that_remembers(roleq, model, monkeypatch):
    typed = io.StringIO("one\n\ntwo\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    ran = roleq("generate", model, "--max-tokens", 3, "--ignore-eos")
    chat = roleq_cli.Chat(model)
    replies = [chat.reply(text, max_tokens=3, ignore_eos=True) for text in ("one", "two")]
    assert (ran.code, ran.out) == (0, "".join(f"{reply.text}\n" for reply in replies))
    assert replies[1].prompt_tokens > 2 * replies[0].prompt_tokens
    assert ran.err.count("reached --max-tokens") == 2


def test_a_prompt_beyond_the_context_is_refused_with_both_lengths(roleq, model):
    roleq("generate", model, "x" * 100).refused("120 tokens", "context is 96")
    roleq("generate", model, "").refused("empty")


def test_templates_render_as_in_transformers_and_cannot_escape(tmp_path):
    template = (
        "{{ bos_token }}\n{% for m in messages %}\n  {% if not m.content %}{% continue %}{% endif %}\n"
        "{%- generation %}{{ m | tojson }}{% endgeneration %}{{ eos_token }}{% endfor %}"
        "{% if tools is none %}!{% endif %}"
    )
    folder, messages = (
        save_tiny_model(tmp_path / "m"),
        [{"role": "user", "content": text} for text in ("é<b>", "", "2")],
    )
    (folder / "chat_template.jinja").write_text(template)
    assert (
        Vocabulary(open_source(folder)).encode(messages)
        == byte_tokenizer(template).apply_chat_template(messages)["input_ids"]
    )
    (folder / "chat_template.jinja").write_text("{{ ''.__class__.__mro__[1] }}")
    with pytest.raises(roleq_cli.RoleqError, match="unsafe"):
        Vocabulary(open_source(folder)).encode(messages)


def test_sampling_follows_the_tempered_chances_of_the_likeliest_tokens():
    chances, random = torch.tensor([0.2, 0.01, 0.49, 0.3]), np.random.default_rng(1)
    drawn = np.bincount([sample(2 * chances.log().numpy(), 2.0, random) for _ in range(4000)]) / 4000
    np.testing.assert_allclose(drawn, [0.202, 0, 0.495, 0.303], atol=0.025)
    assert drawn[1] == 0


def test_a_long_conversation_forgets_its_oldest_turns(model):
    chat = roleq_cli.Chat(model)
    for number in range(6):
        assert chat.reply(f"turn {number}", max_tokens=2, ignore_eos=True).new_tokens == 2
    asked = [message["content"] for message in chat.messages[::2]]
    assert asked[-2:] == ["turn 4", "turn 5"] and "turn 0" not in asked


def test_a_conversation_goes_on_after_a_prompt_that_is_too_long(roleq, model, monkeypatch):
    typed = io.StringIO("x" * 100 + "\nhi\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    ran = roleq("generate", model, "--max-tokens", 3, "--ignore-eos")
    assert "context is 96" in ran.err
    assert (ran.code, ran.out) == (0, roleq_cli.generate(model, "hi", max_tokens=3, ignore_eos=True).text + "\n")


def test_a_stray_byte_becomes_a_replacement_character():
    tokenizer = Tokenizer(models.BPE({"a": 0, "<0x0A>": 1, "<0xF0>": 2}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert "".join(map(TextStream(tokenizer, []).add, [0, 1, 2, 0, 0])) == "a\n\ufffdaa"


LISTED = {str(256 + index): {"content": text, "special": True} for index, text in enumerate(["<s>", "</s>", "<pad>"])}


@pytest.mark.parametrize(
    ("settings", "older"),
    [
        ({"added_tokens_decoder": LISTED | {"259": {"content": "<end>", "special": True}}, "eos_token": "<end>"}, {}),
        ({"bos_token": None, "eos_token": None, "tokenizer_class": "GPT2Tokenizer"}, {}),
        ({}, {"eos_token": "<pad>"}),
    ],
    ids=["a token that only the config lists", "the class's defaults", "an older map that disagrees"],
)
def test_special_tokens_are_found_where_transformers_finds_them(tmp_path, settings, older):
    folder, messages = save_tiny_model(tmp_path / "m"), [{"role": "user", "content": "hi"}]
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | settings
    (folder / "tokenizer_config.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))
    (folder / "special_tokens_map.json").write_text(json.dumps(older))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    (stock := AutoTokenizer.from_pretrained(folder)).backend_tokenizer.save(str(folder / "saved.json"))
    if "added_tokens_decoder" not in settings:
        (folder / "saved.json").replace(folder / "tokenizer.json")
    ours = Vocabulary(open_source(folder))
    assert ours.encode(messages) == stock.apply_chat_template(messages)["input_ids"]
    assert stock.eos_token_id in ours.stops
