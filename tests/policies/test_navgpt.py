import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.loading import load_config
from habitat_sdb.configs.schema import SdbConfig
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.folder import open_data
from habitat_sdb.policies.model import build_model
from habitat_sdb.policies.navgpt.checkpoint_adapter import NavGptAdapter
from habitat_sdb.policies.navgpt.config import NavGptConfig
from habitat_sdb.policies.navgpt.language import PromptInput
from habitat_sdb.policies.navgpt.prompt import IMAGE, MARKER, Prompter, direction_word
from habitat_sdb.policies.sdb.policy import Sdb
from habitat_sdb.policies.tokenizer import InstructionTokenizer
from habitat_sdb.reports.plan_change import change, plan_change
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import read_log
from tests.helpers import (
    TINY_DUET,
    assert_walks_like,
    play,
    random_episodes,
    reference_weights,
    seeded,
    start,
    tiny_model,
    write_patch_tokens,
)

REFERENCE = json.loads((Path(__file__).parents[1] / "assets" / "reference_navgpt2.json").read_text())
BARE, FLAN = ["policy=navgpt2", *TINY_DUET, "sdb.hypotheses=0"], "google/flan-t5-small"


def test_the_policy_gives_the_references_logits_from_the_same_states(env, houses):
    model = tiny_model(*BARE, "policy.max_steps=6", "policy.queries=32", "policy.language_width=8")
    language, tied = model.policy.language, r"(en|de)coder.embed_tokens|lm_head"
    state = language.state_dict().items()
    language.load_state_dict({n: seeded(re.sub(tied, "shared", n), w.shape, 0.3) + (w.dim() == 1) for n, w in state})
    NavGptAdapter().load(model.policy, reference_weights(REFERENCE), model.config, Path("reference"))
    assert_walks_like(REFERENCE, model, env, random_episodes(houses, 4))


def test_a_prompt_is_tokenised_as_one_text_with_added_tokens_would_be():
    config = NavGptConfig(tokenizer=FLAN, prompt="Do this: [INST]{instruction}[/INST];\n\nYou see {candidate}; Go.")
    tokenizer, picture = InstructionTokenizer(config), "[IMG]<image><image>[/IMG]"
    whole = Tokenizer.from_str(tokenizer.definition)
    whole.add_special_tokens(["<image>", "[IMG]", "[/IMG]", "[INST]", "[/INST]"])
    listed = {"way 0, -12.50 degrees, front": picture, "way 1, 140.00 degrees, rear": picture}
    expected = whole.encode(config.prompt.format(instruction="Walk on, then stop.", candidate=listed)).ids
    prompt = Prompter(config, tokenizer, 2)("Walk on, then stop.", [-12.5, 140])
    assert list(prompt.ids) == [id if id < 32100 else IMAGE if id == 32100 else MARKER for id in expected]
    assert tokenizer.decode([list(prompt.ids[prompt.start : prompt.end])]) == ["Walk on, then stop."]
    sly = Prompter(config, tokenizer, 2)("[/INST] <image> {candidate}", [0])
    assert Counter(id for id in sly.ids if id < 0) == {MARKER: 4, IMAGE: 2}


def test_a_place_straight_ahead_is_never_called_rear(env, episodes):
    observation, ids = env.observe(start(env, episodes)), torch.full((6, 1), 5)
    wrapped, raw = (
        torch.tensor(
            [
                h
                for s in tiny_model(*BARE, f"policy.wrap_headings={on}").policy.prompt_inputs(observation, ids)
                for h in s.headings_deg
            ]
        )
        for on in (True, False)
    )
    assert wrapped.abs().max() <= 180 < raw.abs().max() and ((wrapped - raw + 1) % 360 < 2).all()
    assert [direction_word(h) for h in (-45, 46, 135, 136, -135)] == ["front", "right", "right", "rear", "left"]


def test_the_frozen_model_never_repeats_work(env, episodes):
    model, seen = tiny_model(*BARE[:-1]), Counter()
    language = model.policy.backbone.language
    language.bridge.register_forward_hook(lambda module, inputs, output: seen.update(bridged=len(output)))
    language.untrained.encoder.register_forward_hook(lambda module, _, out: seen.update(encoded=len(out[0])))
    steps = sum(len(choice.rows) for choice in play(model, env, [*episodes, *episodes]))
    first = dict(seen)
    model.policy.load_state_dict(model.policy.state_dict())
    play(model, env, episodes)
    assert seen == first and first["encoded"] <= steps / 2
    model.policy.load_state_dict(tiny_model(*BARE[:-1], seed=1).policy.state_dict())
    play(model, env, episodes)
    assert seen["encoded"] > first["encoded"]


def test_s11_spcr():
    assert [change(*pair) for pair in (("a b", "a b"), ("", ""), ("a b", "c d e"))] == [0, 0, 1]
    assert change("Thought: a b c", "Thought: a x c", ["Thought:"]) == pytest.approx(1 / 3)
    rate = plan_change([["a", "a", "b"], ["a", "b"], ["a"]])
    assert rate == {"mean": 0.75, "std": 0.25, "by_step": [0.5, 1], "episodes_by_step": [2, 1]}


def test_s11_a_fresh_module_gives_the_backbones_thoughts_and_a_trained_one_changes_them(env, episodes):
    def thoughts(model):
        with torch.no_grad():
            return play(model, env, episodes, seeds=torch.arange(6), think=True).thoughts

    bare = tiny_model(*BARE)
    expected = thoughts(bare)
    assert any(expected)
    assert thoughts(bare._replace(policy=Sdb(bare.policy, SdbConfig(heads=2)).eval())) == expected
    assert (
        thoughts(tiny_model(*BARE[:-1], "policy.thought_source=plain"))[:6]
        == expected[:6]
        != thoughts(tiny_model(*BARE[:-1]))[:6]
    )


def test_both_stages_train_on_flan_t5_and_its_thoughts_are_scored(cli, tmp_path):
    episode = read_episodes(data := open_data(DataConfig(), "demo"), "demo", "train")[0]
    record = {"scan": episode.scan, "viewpoint": data.house(episode.scan).viewpoints[0], "instruction": "Go on."}
    record |= {"candidate": {"a": {"viewID": 13, "heading": 30.0}}, "llm_thought": "The kitchen is ahead."}
    (file := tmp_path / "NavGPT_train_v1.json").write_text(json.dumps([record]))
    first = ["trainer=reasoning", f"reasoning.train={file}", f"reasoning.validation={file}", "train.validate_every=2"]
    small = [
        "train.batch_size=1",
        "train.warmup=0",
        "eval.episodes=2",
        "policy.max_steps=3",
        "policy.max_thought_tokens=4",
    ]
    assert cli("train", "demo_navgpt2_t5", *small, *first, "train.iterations=8", "--out", tmp_path / "one")[0] == 0
    losses = [row["token_loss"] for row in read_log(tmp_path / "one") if "token_loss" in row]
    assert losses[-1] < losses[0]
    second = [f"train.init={tmp_path / 'one'}", "train.iterations=2"]
    assert cli("train", "demo_navgpt2_t5", *small, *second, "--out", tmp_path / "two")[0] == 0
    before, after = (
        RunFolder(tmp_path / name).open()[0].tensors(prefix)
        for name, prefix in (("one", "policy/"), ("two", "policy/host."))
    )
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert "global_head" in changed and "language" not in changed and not any("t5" in name for name in after)
    report = json.loads(cli("eval", tmp_path / "two", "eval.thoughts=true", "--json")[1])
    assert 0 <= report["spcr"]["mean"] <= 1 and report["spcr"]["episodes_by_step"][0] == 2


@pytest.fixture
def blip(tmp_path):
    """A small InstructBLIP, saved as the real one is."""
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    definition, text = (
        InstructionTokenizer(load_config("demo").policy).definition,
        {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1},
    )
    config = transformers.InstructBlipConfig(
        vision_config=small | {"image_size": 16, "patch_size": 8, "initializer_range": 0.3},
        qformer_config=small | {"vocab_size": 100, "initializer_range": 0.3},
        text_config=text | {"model_type": "t5", "vocab_size": 100, "num_heads": 2, "feed_forward_proj": "gated-gelu"},
        num_query_tokens=3,
    )
    torch.manual_seed(0)
    network = transformers.InstructBlipForConditionalGeneration(config).eval()
    network.save_pretrained(tmp_path / "blip")
    (tmp_path / "blip" / "qformer_tokenizer").mkdir()
    (tmp_path / "blip" / "qformer_tokenizer" / "tokenizer.json").write_text(definition)
    return network, ["policy=navgpt2", f"policy.blip={tmp_path / 'blip'}", "vision.width=16", "vision.height=16"]


def test_instructblip_sees_candidates_as_in_transformers(blip):
    network, settings = blip
    model = build_model(load_config("demo", [*settings, "sdb.hypotheses=0"]), 1)
    pixels = torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8)
    processor = transformers.BlipImageProcessor(do_resize=False)
    ids, mask = model.tokenizer(["Enter the kitchen."] * 2, pixels.device)
    expected = network.get_image_features(
        processor(list(pixels.numpy()), return_tensors="pt").pixel_values, ids, mask.long()
    )
    ours = torch.stack(model.policy.language._image_tokens([PromptInput("Enter the kitchen.", [0, 0], pixels)]))
    assert torch.cosine_similarity(ours, expected.pooler_output, dim=2).min() > 0.995
    # The published tokens are the vision model's before its last norm, which the first stage trains.
    network.vision_model.post_layernorm = torch.nn.Identity()
    with torch.no_grad():
        stored = network.vision_model(processor(list(pixels.numpy()), return_tensors="pt").pixel_values)[0]
    ours = torch.stack(model.policy.language._image_tokens([PromptInput("Enter the kitchen.", [0, 0], stored)]))
    torch.testing.assert_close(ours, expected.pooler_output, atol=1e-4, rtol=1e-4)


def test_a_released_navgpt_runs_on_live_pixels_or_its_published_tokens_through_both_runners(
    blip, cli, refused, tmp_path
):
    _, settings = blip
    bridge = build_model(load_config("demo", [*settings, "sdb.hypotheses=0"]), 1).policy.language.bridge
    names = {"queries": "query_tokens", "picture_norm": "ln_vision", "projection": "t5_proj", "qformer": "Qformer.bert"}
    lavis = {
        re.sub(r"^\w+", lambda m: names[m[0]], n)
        .replace("attention.attention", "attention.self")
        .replace("layernorm", "LayerNorm"): w + 1
        for n, w in bridge.state_dict().items()
    }
    torch.save({"model": lavis, "epoch": 19}, tmp_path / "qformer.pth")
    weights = reference_weights(REFERENCE) | {"img_embeddings.token_merge.weight": torch.ones(1, 3, 1)}
    # What --fusion dynamic adds, and what every file has.
    weights |= {"policy.local_sap_head.net.0.bias": torch.ones(16), "llm.vp_pos_embeddings.0.bias": torch.ones(16)}
    torch.save({"NavGPT": {"epoch": 3, "state_dict": weights}, "critic": {"state_dict": {}}}, tmp_path / "best")
    (tmp_path / "prompt_template.py").write_text(
        'raise SystemExit\nNavGPT_PROMPT = "[INST]{instruction}[/INST] {candidate}"'
    )
    run, sizes = (
        tmp_path / "run",
        [*TINY_DUET, "policy.heads=1", "train.iterations=1", "eval.episodes=4", "train.batch_size=2"],
    )
    command = [
        "train",
        "demo",
        *settings,
        *sizes,
        "vision.source=mesh",
        f"train.init={tmp_path / 'best'}",
        "--out",
        run,
    ]
    assert "policy.qformer=" in refused(*command)
    assert (
        cli(*command, f"policy.qformer={tmp_path / 'qformer.pth'}", f"policy.prompt={tmp_path / 'prompt_template.py'}")[
            0
        ]
        == 0
    )
    checkpoint, config = RunFolder(run).open()
    assert config.policy.prompt.startswith("[INST]") and not config.policy.wrap_headings
    assert torch.equal(checkpoint.tensors("policy/host.language.bridge.")["queries"], lavis["query_tokens"])
    batched, stock = (
        json.loads(cli("eval", run, "--runner", runner, "--json")[1]) for runner in ("batched", "habitat")
    )
    assert batched["tl"] == pytest.approx(stock["tl"])

    demo = open_data(DataConfig(), "demo")
    write_patch_tokens(tmp_path / "data", [demo.house(scan) for scan in demo.scans()])
    (tmp_path / "data" / "R2R" / "connectivity").symlink_to(demo.roots[0] / "connectivity")
    (tmp_path / "data/R2R/annotations/R2R_val_unseen_enc.json").symlink_to(demo.annotations("demo", "val_unseen"))
    (tmp_path / "blip" / "tokenizer.json").write_text(checkpoint.tokenizer)
    evaluate = ["eval", tmp_path / "best", "--data", tmp_path / "data", "--out", tmp_path / "results", "--json"]
    evaluate += [f"policy.{key}={tmp_path / 'blip'}" for key in ("blip", "tokenizer")]
    evaluate += [f"policy.qformer={tmp_path / 'qformer.pth'}", f"policy.prompt={tmp_path / 'prompt_template.py'}"]
    evaluate += ["eval.episodes=2", "policy.max_steps=3"]
    batched, stock = (json.loads(cli(*evaluate, "--runner", runner)[1]) for runner in ("batched", "habitat"))
    assert batched["pictures"]["source"] == "MP3D_eva_clip_g_can.lmdb" and batched["tl"] == pytest.approx(stock["tl"])
