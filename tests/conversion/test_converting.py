import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import roleq_cli
from roleq_cli import Note, RoleqError, Step
from roleq_cli.checkpoint.sources import open_source
from roleq_cli.conversion import converting, layers, preflight, recipes, work
from roleq_cli.conversion.budget import Budget
from roleq_cli.conversion.costs import Costs
from roleq_cli.conversion.openings import opening_batches
from roleq_cli.conversion.own_text import write_calibration
from roleq_cli.conversion.planes import allocate, plane_units
from roleq_cli.conversion.rotation import rotate
from roleq_cli.conversion.user_text import read_calibration
from roleq_cli.progress import silent
from roleq_cli.ternary.roles import AxisRule
from tests.conversions import ALONE, BEST, PAPER, convert, float32_job
from tests.format_reader import read_matrices
from tests.tiny_models import (
    VOCABULARY,
    byte_tokenizer,
    edit_config,
    save_tiny_model,
    sentences,
    some_tokens,
    stock_logits,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path / "m", dtype=torch.bfloat16)


@pytest.fixture
def text():
    Path("text.txt").write_text("\n".join(sentences(40)), "utf-8")
    return "text.txt"


def notes_of(*arguments, **options):
    events = []
    convert(*arguments, progress=events.append, **options)
    return " ".join(event.text for event in events if isinstance(event, Note))


def weights_of(folder):
    return (Path(folder) / "model.safetensors").read_bytes()


def test_the_command_converts_a_chat_model_that_stays_one(roleq, model, monkeypatch):
    monkeypatch.setitem(recipes.RECIPES, ("best", "quick"), BEST)
    (model / "README.md").write_text("---\nlicense: mit\n---\nTheir card.\n")
    ran = roleq("convert", model, "--bits", 2.8, "--effort", "QUICK", "--json")
    assert all(words in ran.err for words in ("GB of memory", "block 2 of 2, error"))
    assert roleq("account", "m.roleq", "--json").json["total"] == ran.json["total"]
    assert ran.json["total"]["file_bytes"] == len(weights_of("m.roleq"))
    assert roleq("verify", "m.roleq", "--against", model).code == roleq("unpack", "m.roleq").code == 0
    roleq("verify", "m.roleq", "--against", model, "--max-error", 1).refused("roleq eval")
    card = Path("m.roleq/README.md").read_text()
    assert card.startswith("---\nlicense: mit\n---\n") and card.endswith("Their card.\n") and str(model) not in card
    assert all(f"{x:.4f}" in card for x in (ran.json["held_out_kl"], ran.json["total"]["block_bits_per_weight"]))
    unpacked = AutoModelForCausalLM.from_pretrained("m.unpacked")
    assert unpacked.lm_head.weight is unpacked.model.embed_tokens.weight
    assert (unpacked.dtype, unpacked.generation_config.eos_token_id) == (torch.bfloat16, 257)
    assert AutoTokenizer.from_pretrained("m.unpacked").chat_template == byte_tokenizer().chat_template
    assert not Path("m.roleq.work").exists()


@pytest.mark.parametrize(("bits", "end_planes"), [(1.95, 3), (2.2, 3), (3.0, 4), (5.5, 4)])
@pytest.mark.parametrize("recipe", [PAPER, BEST], ids=["paper", "best"])
def test_the_bits_are_at_most_the_budget_and_near_it(model, text, bits, end_planes, recipe):
    account = convert(model, bits=bits, calibration=text, recipe=recipe, skip="distillation").account
    tensors = load_file("out/model.safetensors")
    ours = [t for name, t in tensors.items() if "_proj.weight" in name]
    stored = 8 * sum(t.nbytes for t in ours) / (2 * 48 * (48 + 24 + 24 + 48 + 3 * 80))
    assert bits - 0.02 <= stored == account.block_bits_per_weight <= bits
    assert len(account.matrices[0].layout.plane_units) == end_planes


def test_a_size_limits_the_whole_output_and_the_least_is_named(model, text):
    with pytest.raises(RoleqError, match="the least that can") as refusal:
        convert(model, size="1kB")
    least = int(str(refusal.value).rpartition("(")[2].split()[0].replace(",", ""))
    for size in (least, least + 7000):
        convert(model, size=size, calibration=text, force=True)
        assert size - 110 <= len(weights_of("out")) <= size  # 0.02 bits of 41,472 weights


def test_a_size_is_filled_even_where_the_next_best_unit_would_begin_a_plane(model):
    plan, generator = float32_job(model, PAPER)[0].plan, torch.Generator().manual_seed(42)
    scores = {site.path: torch.rand(units, generator=generator) ** 8 for site, (units,) in plan.full(1).items()}
    least = plan.planned_header(plan.full(1)).file_bytes
    for size in range(least + 2000, least + 9000, 350):
        depths = allocate(plan, scores, Budget(size, in_bytes=True))
        assert size - 110 <= plan.planned_header(plane_units(depths)).file_bytes <= size


def test_too_few_bits_are_refused_with_a_number_that_works(roleq, model):
    least = roleq("convert", model, "--bits", 1.6).refused("the least that can").split()[-1].rstrip(".")
    assert roleq("convert", model, "--bits", least, "--dry-run").code == 0
    roleq("convert", model, "--bits", float(least) - 1e-4).refused("cannot be met")
    roleq("convert", model, "--bits", 2, "--size", "1GB").refused("not both")
    roleq("convert", model, "--size", "big").refused("500MB")
    assert [path.name for path in Path().iterdir()] == ["m"]


def test_three_planes_are_the_most_and_one_is_all_without_that_stage(model, text):
    for options, planes in (({}, 3), ({"skip": ["planes"]}, 1)):
        account = convert(model, bits=9, calibration=text, force=True, **options).account
        assert all(m.layout.plane_units == (m.layout.units,) * planes for m in account.matrices if m.in_block)


def test_each_stage_can_be_skipped_and_feedback_and_distillation_help(model, text):
    recipe = replace(PAPER, steps=30, rate=1e-2)
    whole = convert(model, "whole", calibration=text, recipe=recipe).held_out_kl
    for stage in recipes.Stage:
        without = convert(model, stage.value, calibration=text, recipe=recipe, skip=[stage]).held_out_kl
        assert weights_of(stage.value) != weights_of("whole")
        assert stage in ("rotation", "refit") or without > whole


def test_a_distillation_that_does_harm_is_undone(model, text):
    convert(model, "wild", calibration=text, recipe=replace(BEST, rate=5.0))
    convert(model, "without", calibration=text, recipe=BEST, skip="distillation")
    assert weights_of("wild") == weights_of("without")


def test_drift_correction_brings_the_student_nearer(model, text):
    recipes = (replace(BEST, held_out_windows=16, drift_correction=on) for on in (False, True))
    plain, corrected = (convert(model, calibration=text, force=True, recipe=r, skip="distillation") for r in recipes)
    assert corrected.held_out_kl < 0.9 * plain.held_out_kl


@pytest.mark.parametrize("axis", ["row", "column"])
def test_an_axis_can_be_forced_and_a_reader_from_the_docs_agrees(tmp_path, text, axis):
    account = convert(save_tiny_model(tmp_path / "m", "gpt2"), calibration=text, recipe=BEST, axis=axis).account
    assert {m.layout.axis for m in account.matrices if m.in_block} == {"column" if axis == "row" else "row"}
    unpacked = load_file(roleq_cli.unpack("out").output / "model.safetensors")
    for (name, _), matrix in read_matrices("out/model.safetensors").items():
        np.testing.assert_allclose(unpacked[name], matrix, atol=1e-6)


class Killed(BaseException):
    pass


def kill_at(stage, share=0.5):
    def progress(event):
        if isinstance(event, Step) and event.stage == stage and event.done >= share * event.total:
            raise Killed

    return progress


@pytest.mark.parametrize("seconds_between_saves", [0, 1000])
def test_a_run_killed_at_each_stage_resumes_to_the_same_bytes(model, monkeypatch, seconds_between_saves):
    monkeypatch.setattr(work, "SECONDS_BETWEEN_SAVES", seconds_between_saves)
    convert(model, "whole", recipe=BEST)
    stages = [
        "learning the rotation",
        "rotating",
        "writing calibration text",
        "measuring sensitivity",
        "quantizing blocks",
        "distilling",
    ]
    for stage in stages:
        with pytest.raises(Killed):
            convert(model, recipe=BEST, progress=kill_at(stage))
        assert not Path("out").exists()
    events = []
    convert(model, recipe=BEST, progress=events.append)
    assert weights_of("out") == weights_of("whole")
    steps = [event for event in events if isinstance(event, Step) and event.stage != "rotating"]
    assert (steps[0].stage, steps[0].done) == ("distilling", 0 if seconds_between_saves else 2)


@pytest.mark.parametrize("change", ["seed", "bits", "source"])
def test_other_settings_or_another_source_do_not_reuse_the_work(model, text, change):
    with pytest.raises(Killed):
        convert(model, calibration=text, progress=kill_at("distilling"))
    if change == "source":
        save_tiny_model(model, dtype=torch.bfloat16, edit=lambda model: model.lm_head.weight.neg_())
    options = {"calibration": text} | {"seed": {"seed": 1}, "bits": {"bits": 2.5}}.get(change, {})
    assert "starting afresh" in notes_of(model, **options)
    convert(model, "fresh", **options)
    assert weights_of("out") == weights_of("fresh")


def test_singular_hessians_get_more_damping(tmp_path, model, text):
    assert "singular" not in notes_of(save_tiny_model(tmp_path / "thin", hidden_size=16), calibration=text)
    Path("repeated.txt").write_text("ab" * 400)
    assert "more damping" in notes_of(model, "repeated", calibration="repeated.txt")

    def kill_channels(model):
        for parameter in model.model.layers[0].mlp.up_proj.parameters():
            parameter[:5] = 0

    dead = save_tiny_model(tmp_path / "dead", hidden_size=16, edit=kill_channels)
    assert "more damping" in notes_of(dead, "alive", calibration=text, skip="rotation", recipe=BEST)
    assert stock_logits(roleq_cli.unpack("alive").output, some_tokens()).isfinite().all()


@pytest.mark.parametrize("target", ["roleq", "gguf"])
def test_the_default_recipe_survives_units_that_are_all_zero(tmp_path, text, target):
    def kill_units(model):
        for block in model.model.layers:
            block.mlp.up_proj.weight[:9], block.mlp.up_proj.bias[:9], block.mlp.down_proj.weight[:, 5:20] = 0, 0, 0
            block.self_attn.o_proj.weight[:, :24], block.self_attn.k_proj.weight[:] = 0, 0
        model.lm_head.weight[-1] = 0

    report = convert(save_tiny_model(tmp_path / "m", edit=kill_units), calibration=text, recipe=BEST, target=target)
    assert report.held_out_kl < 0.3 and roleq_cli.verify("out").ok
    assert target == "roleq" or roleq_cli.export("out").account.packed


def test_an_expert_that_no_token_reaches_gets_the_data_free_fit(tmp_path):
    folder = save_tiny_model(tmp_path / "m", "mixtral", num_local_experts=8, num_experts_per_tok=1)
    (folder / "chat_template.jinja").unlink()  # it would bring in other tokens
    Path("one.txt").write_text("a" * 800)
    assert "no calibration token" in notes_of(
        folder, calibration="one.txt", skip=["rotation", "planes", "distillation"]
    )
    ours, theirs = read_matrices("out/model.safetensors"), load_file("m/model.safetensors")
    names = [name for name, _ in ours if "layers.0" in name and name.endswith("w2.weight")]
    assert (
        sum(np.allclose(ours[name, None], roleq_cli.fit(theirs[name], "writer").dense(), rtol=1e-3) for name in names)
        == 7
    )


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_a_family_says_which_rotation_it_goes_without(tmp_path, family):
    assert "without the rotation r1" in notes_of(save_tiny_model(tmp_path / "m", family), dry_run=True)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_own_text_is_half_chat_and_follows_the_models_chances(tmp_path, family):
    job, _ = float32_job(save_tiny_model(tmp_path / "m", family), replace(PAPER, text_windows=100))
    with torch.no_grad():
        tokens = write_calibration(job, rotate(job), byte_tokenizer())
    assert [line.startswith("<s>user: ") for line in byte_tokenizer().batch_decode(tokens)] == [False, True] * 52
    chances = stock_logits("m", tokens)[:, 8:-1].log_softmax(-1)
    surprise, entropy = -chances.gather(2, tokens[:, 9:, None]).mean(), -(chances.exp() * chances).sum(-1).mean()
    assert abs(surprise - entropy) < 0.08


def read(name):
    return read_calibration(Path(name), byte_tokenizer(), VOCABULARY, replace(PAPER, window=32), 42, silent)


def test_openings_begin_with_many_tokens_and_as_a_chat_does_unless_all_texts_begin_alike(model):
    job, tokenizer, text = float32_job(model, replace(BEST, openings=99))[0], byte_tokenizer(), some_tokens(60) % 100
    embedding = torch.randn(VOCABULARY, 48) * (torch.arange(48) < 40)
    embedding[200:208, 40:] = 3 * torch.eye(8)  # these have directions to themselves, and are not in the text
    embedding[:100] *= 50  # which norms undo
    openings = torch.cat(opening_batches(job, text, embedding, tokenizer))
    firsts = set(openings[:, 0].tolist())
    assert openings.shape == (99, 4) and len(firsts) > 50 and firsts >= set(range(200, 208))
    assert tokenizer("<s>use").input_ids in openings.tolist()
    text[:, 0] = tokenizer.bos_token_id
    assert opening_batches(job, text, embedding, tokenizer) == []


def test_a_third_of_plain_text_is_dealt_out_as_chat_if_the_model_has_a_template():
    def windows(line, tokenizer):
        Path("t.txt").write_text(f"{line}\n" * 200)
        tokens = read_calibration(Path("t.txt"), tokenizer, VOCABULARY, replace(PAPER, window=64), 42, silent)
        return tokenizer.batch_decode(tokens[:6])

    line = "Is it so? Yes.  It is! Quite so"  # with its newline, half a window
    plain, chat = f"{line}\n" * 2, "<s>user: Is it so?</s><s>assistant: Yes. It is! Quite so\nIs it so?</s><s>use"
    assert windows(line, byte_tokenizer(None)) == [plain] * 6
    assert windows(line, byte_tokenizer()) == [plain, chat, plain] * 2
    assert windows("<s>user: Fine.</s>", byte_tokenizer()) == windows("<s>user: Fine.</s>", byte_tokenizer(None))


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('no') }}", "chat template fails on it"), ("<pad>", "gives the token 258, and the model has")],
)
def test_a_template_that_fails_or_gives_an_unknown_token_is_refused(text, template, cause):
    with pytest.raises(RoleqError, match=f"text.txt: .*{cause}"):
        read_calibration(Path(text), byte_tokenizer(template), 258, replace(PAPER, window=64), 42, silent)


def test_calibration_reads_alike_in_every_form():
    lines = sentences(30)
    chats = [[{"role": "user", "content": line}] for line in lines]
    Path("a.txt").write_text("\n".join(lines), "utf-8")
    Path("b.TXT").write_bytes(("\ufeff" + "\r\n\r\n".join(lines) + "\r\n").encode())
    Path("c.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(json.dumps({"Text": line}) for line in lines)).encode())
    parquet.write_table(pa.table({"text": [None, *lines]}), "d.parquet")
    assert all(torch.equal(read(name), read("a.txt")) for name in ("b.TXT", "c.jsonl", "d.parquet"))
    assert byte_tokenizer().decode(read("a.txt")[0])[2:-2] in "\n".join(lines)
    Path("e.txt").write_text("\n".join(f"<s>user: {line}</s>" for line in lines), "utf-8")
    Path("f.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    parquet.write_table(pa.table({"messages": chats}), "g.parquet")
    assert all(torch.equal(read(name), read("e.txt")) for name in ("f.jsonl", "g.parquet"))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("t.txt", b"too little", "at least 256 are needed"),
        ("t.txt", "words".encode("utf-16") * 200, "UTF-8"),
        ("t.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2 has neither"),
        ("t.jsonl", b'{"messages": [{"from": "user", "value": "a"}]}', "without a 'role'"),
        ("t.jsonl", b"words", "line 1 is not JSON"),
        ("t.parquet", b"words", "not a Parquet file"),
    ],
    ids=range(6),
)
def test_bad_calibration_is_refused(roleq, model, name, data, cause):
    Path(name).write_bytes(data)
    roleq("convert", model, "--calibration", name).refused(name, cause)


def test_with_little_memory_distillation_keeps_its_codes_packed_for_the_same_result(model, text, monkeypatch):
    roomy, unpacked = convert(model, "roomy", calibration=text, recipe=BEST), []
    short_at_first = iter(["too little"])
    monkeypatch.setattr(converting, "lacking_memory", lambda costs, device: next(short_at_first, None))
    monkeypatch.setattr(layers, "unpack_trits", lambda *given: unpacked.append(1) or roleq_cli.unpack_trits(*given))
    assert convert(model, calibration=text, recipe=BEST).held_out_kl == roomy.held_out_kl
    assert unpacked and weights_of("out") == weights_of("roomy")


def test_too_little_memory_or_disk_is_said_before_any_work(roleq, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(preflight, "available_memory", lambda device: 10**8)
        roleq("convert", model).refused("GB of memory", "0.1 GB free")
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    roleq("convert", model).refused("MB of disk")
    assert [path.name for path in Path().iterdir()] == ["m"]


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"model_type": "olmo"}, {}, "'olmo' is not one of"),
        ({"use_bidirectional_attention": True}, {}, "'use_bidirectional_attention'"),
        ({"num_hidden_layers": 3}, {}, "config says 3"),
        ({"intermediate_size": 64}, {}, "config says [64, 48]"),
        ({"tie_word_embeddings": False}, {}, "'lm_head.weight'"),
        ({}, {"score.weight": torch.ones(2, 48)}, "'score.weight' is no part"),
        ({}, {"model.layers.1.mlp.up_proj.weight": torch.full((80, 48), torch.nan)}, "NaN at [0, 0]"),
    ],
)
def test_what_the_table_does_not_cover_is_refused_by_name(roleq, model, config, tensors, cause):
    edit_config(model, **config)
    own = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(own | tensors, model / "model.safetensors")
    roleq("convert", model).refused(cause)
    assert [path.name for path in Path().iterdir()] == ["m"]


@pytest.mark.parametrize("name", ["converted-v1", "converted-v1-transposed", "converted-v1-float-ends"])
def test_the_converted_fixtures_of_version_1_still_give_their_logits(name):
    unpacked = roleq_cli.unpack(FIXTURES / name, "back", dtype="float32").output
    expected = load_file(FIXTURES / f"{name}-logits.safetensors")
    torch.testing.assert_close(stock_logits(unpacked, expected["tokens"]), expected["logits"], atol=1e-3, rtol=1e-3)


def test_the_fixtures_use_every_feature_of_the_format():
    paths = [*FIXTURES.glob("quantized*"), *FIXTURES.glob("*/model.safetensors")]
    files = [open_source(path).packed.contents for path in paths]
    matrices = [matrix for contents in files for matrix in contents.matrices]
    layouts = [matrix.layout for matrix in matrices]
    assert {len(layout.plane_units) for layout in layouts} == {1, 2, 3, 4}
    assert {layout.axis for layout in layouts if len(set(layout.plane_units)) > 1} == {"row", "column"}
    assert {matrix.fit for matrix in matrices} == {"exact", "joint", "calibrated"}
    assert all(any(getattr(layout, key) for layout in layouts) for key in ("cross_scales", "hadamard", "transposed"))
    assert all(any(getattr(contents, key) for contents in files) for key in ("ties", "rotation", "source_metadata"))
    assert any(matrix.member for matrix in matrices) and any(contents.separator != ":" for contents in files)


@pytest.mark.parametrize("recipe", [PAPER, BEST], ids=["paper", "best"])
def test_a_token_that_was_never_trained_keeps_its_tiny_embedding(tmp_path, text, recipe):
    model = save_tiny_model(tmp_path / "m", "qwen3", edit=lambda model: model.model.embed_tokens.weight[7].mul_(1e-21))
    back = roleq_cli.unpack(convert(model, calibration=text, recipe=recipe).output).output
    ours, theirs = (load_file(f / "model.safetensors")["model.embed_tokens.weight"][7].double() for f in (back, model))
    assert float(ours.norm() / theirs.norm()) == pytest.approx(1, abs=0.05)


def test_another_command_leaves_an_interrupted_conversion_to_be_resumed(model, text):
    with pytest.raises(Killed):
        convert(model, calibration=text, progress=kill_at("distilling"))
    roleq_cli.quantize(model, "out")
    assert "resuming" in notes_of(model, calibration=text, force=True)
    assert not Path("out.work").exists()


def test_a_recipe_keeps_its_own_axis_and_target(model, text):
    report = convert(model, calibration=text, recipe=replace(PAPER, axis=AxisRule.ROW, target=recipes.Target.GGUF))
    assert {(m.layout.axis, len(m.layout.plane_units)) for m in report.account.matrices} == {("row", 1)}


def test_the_workers_on_one_machine_share_its_memory(monkeypatch):
    monkeypatch.setattr(preflight, "available_memory", lambda device: 5 * 10**9)
    costs = Costs(2 * 10**9, 0, 0, 0, 0, 0)
    assert preflight.lacking_memory(costs, replace(ALONE, size=8, local_size=2)) is None
    assert "needs about 6.0 GB" in preflight.lacking_memory(costs, replace(ALONE, size=3, local_size=3))
