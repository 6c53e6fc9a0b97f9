import base64
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.loading import load_config
from habitat_sdb.policies.goat.checkpoint_adapter import load_roberta_or_meter
from habitat_sdb.policies.goat.config import GoatConfig
from habitat_sdb.policies.goat.dictionaries import fill_words
from habitat_sdb.policies.goat.policy import Goat
from habitat_sdb.policies.tokenizer import InstructionTokenizer
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import read_log
from habitat_sdb.trainers.pretrained import starting_model
from tests.helpers import CPU, assert_walks_like, make_env, random_episodes, reference_weights, seeded, tiny_model

REFERENCE = json.loads((Path(__file__).parents[1] / "assets" / "reference_goat.json").read_text())
SIZES = {"room": 5, "direction": 6, "landmark": 7, "text": 4, "local": 4, "global": 4}


def encoded(vector):
    return base64.b64encode(vector.numpy().tobytes()).decode()


# What the code of April 2024, which saved the released files, has beside today's: one weight of each such module.
APRIL_EXTRAS = {
    "lang_encoder.txt_self_attn.self.query.weight": (16, 16),
    "img_embeddings.img_self_attn.self.query.weight": (16, 16),
    "img_embeddings.img_obj_attn.crossattention.0.intermediate.dense.weight": (24, 16),
    "embeddings.position_ids": (1, 514),
}
# That code also keeps pretraining's CFP heads when it fine-tunes.
for stream in ("txt", "local", "global"):
    APRIL_EXTRAS[f"tim_{stream}_attn"] = (16, 1)
    layers = [f"tim_{stream}_head.dense", f"tim_{stream}_head.LayerNorm"]
    if stream != "txt":
        parts = ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")
        layers += [f"{stream}_encoder.tim_self_encoder.{part}" for part in parts]
    for layer in layers:
        APRIL_EXTRAS |= {f"{layer}.weight": (16,) if "Norm" in layer else (16, 16), f"{layer}.bias": (16,)}
BACK_DOOR = "logs/backdoor/backdoor_update_features.tsv"
FRONT_DOOR = "logs/frontdoor/frontdoor_update_features.tsv"


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(map(str, row)) + "\r\n" for row in rows))


@pytest.fixture
def released(tmp_path):
    """Opens a checkpoint in a run's folder, with its dictionaries and those from before fine-tuning, as released."""
    for seed, words, features in (
        ("", BACK_DOOR, FRONT_DOOR),
        ("stale", "features/r2r_z_instr_dict.tsv", "features/r2r_cfp_features.tsv"),
    ):
        entries = {kind: [encoded(row) for row in seeded(seed + kind, (count, 16))] for kind, count in SIZES.items()}
        write_rows(tmp_path / words, [[k, "a word", z, 0.1] for k in ("landmark", "direction") for z in entries[k]])
        write_rows(tmp_path / features, zip([0] * 4, entries["text"], entries["local"], entries["global"], strict=True))
    rooms = [["a room", encoded(row), (n + 1) / 15] for n, row in enumerate(seeded("room", (SIZES["room"], 16)))]
    write_rows(tmp_path / "features" / "image_z_dict_clip_50.tsv", rooms)
    (tmp_path / "tokenizer.json").write_text(tiny_model().tokenizer.definition)
    (tmp_path / "ckpts").mkdir()

    def open_model(weights=None, file="ckpts/best_val_unseen.pt", **settings):
        state = {f"vln_bert.{name}": value for name, value in (weights or reference_weights(REFERENCE)).items()}
        torch.save({"vln_bert": {"epoch": 1, "state_dict": state}}, tmp_path / file)
        policy = {"heads": 2, "max_steps": 6, "tokenizer": str(tmp_path), **settings}
        changes = {"data": {"roots": [str(tmp_path)]}, "policy": policy}
        checkpoint, config = RunFolder.to_evaluate(tmp_path / file).open("best", changes)
        return checkpoint.model(config, CPU)

    return open_model


@pytest.mark.parametrize("extras", [{}, APRIL_EXTRAS], ids=["today", "april"])
def test_a_released_checkpoint_gives_the_references_logits_in_a_batch(extras, released, houses):
    model = released(reference_weights(REFERENCE) | reference_weights({"shapes": extras}))
    assert_walks_like(REFERENCE, model, make_env(houses, 16), random_episodes(houses, 4))


def test_a_checkpoint_without_its_own_dictionaries_is_refused_until_they_are_named_or_beside_it(released, tmp_path):
    expected = released().policy.state_dict()
    (tmp_path / "alone" / "deep").mkdir(parents=True)
    with pytest.raises(UserError, match=r"text_dictionary=PATH/backdoor_update.* policy.front_dictionary=PATH/frontd"):
        released(file="alone/deep/best.pt")
    (tmp_path / BACK_DOOR).rename(tmp_path / "alone" / "deep" / Path(BACK_DOOR).name)
    model = released(file="alone/deep/best.pt", front_dictionary=str(tmp_path / FRONT_DOOR))
    torch.testing.assert_close(model.policy.state_dict(), expected)


def test_only_a_file_that_was_not_fine_tuned_with_adjustments_runs_without_them(released):
    def without(pattern):
        return {name: value for name, value in reference_weights(REFERENCE).items() if not re.search(pattern, name)}

    adjustments = r"^front_|\.(z_|do_img|instr_|img_after|concat_linear)"
    assert not released(without(adjustments)).config.policy.adjust
    with pytest.raises(UserError, match=r"lacks front_local_encoder"):
        released(without(r"^front_local"))
    # April's pretraining may have a back door, and never has the memory.
    pretrained = without(r"^front_|pooler|local_his|_cross_attn|instr_") | reference_weights({"shapes": APRIL_EXTRAS})
    first, second = released(pretrained), released(pretrained)
    assert not first.config.policy.adjust
    torch.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), atol=0, rtol=0)
    with pytest.raises(UserError, match="needs the dictionaries"):
        released(pretrained, adjust=True)


def test_a_federation_with_empty_dictionaries_is_refused():
    settings = ["policy=goat", "trainer=federated"]
    with pytest.raises(UserError, match=r"dictionaries \(room, local, global, direction, landmark, text\) are empty"):
        starting_model(load_config("demo", settings), 8, None)
    assert starting_model(load_config("demo", [*settings, "policy.adjust=false"]), 8, None)


def test_a_dictionary_of_another_width_is_named(released, tmp_path):
    (tmp_path / "features" / "image_z_dict_clip_50.tsv").write_text(f"hall\t{encoded(torch.ones(3))}\t1.0")
    with pytest.raises(UserError, match=r"image_z_dict_clip_50.tsv: each entry must be 16"):
        released()


def test_roberta_loads_and_words_are_found_after_split_ones():
    from transformers import RobertaModel

    config = GoatConfig(text_layers=1, panorama_layers=0, cross_layers=1, adjust=False)
    tokenizer = InstructionTokenizer(config)
    goat, text = Goat(config, tokenizer.vocabulary_size, 8).eval(), "Zigzaggingly pass the Chairs."
    load_roberta_or_meter(goat, config.bert)
    ids, _ = tokenizer([text], CPU)
    roberta = RobertaModel.from_pretrained(config.bert, num_hidden_layers=1).eval()
    expected = roberta(ids, position_ids=torch.arange(ids.size(1))[None]).last_hidden_state[0]
    fill_words(goat, tokenizer, [text])
    for kind, token in (("direction", "Ġpass"), ("landmark", "ĠCh")):
        dictionary, place = goat.dictionaries[kind], tokenizer.encode(text).tokens.index(token)
        torch.testing.assert_close(dictionary.entries[dictionary.prior > 0], expected[place, None], atol=1e-4, rtol=0)


def test_pretraining_feeds_dictionaries_that_are_refreshed_and_saved(cli, tmp_path):
    common = [
        "policy=goat",
        "eval.episodes=48",
        "benchmark.validation_splits=[val_unseen]",
        "policy.dictionary_episodes=60",
    ]
    tasks = ["pretrain.tasks=[sap,cfp]", "train.iterations=80", "train.validate_every=20", "train.batch_size=16"]
    assert cli("train", "demo_pretrain", *common, *tasks, "--out", tmp_path / "pre")[0] == 0
    first, *_, last = (row["cfp_loss"] for row in read_log(tmp_path / "pre") if row["kind"] == "val_unseen")
    assert last < first < np.inf
    saved = []
    for steps in (1, 2, 3):
        settings = [f"train.init={tmp_path / 'pre'}", "policy.refresh_every=2", f"train.iterations={steps}"]
        assert cli("train", "demo", *common, *settings, "--out", tmp_path / "run")[0] == 0
        checkpoint, config = RunFolder(tmp_path / "run").open("latest")
        saved.append(
            {kind: d.entries for kind, d in checkpoint.model(config, CPU).policy.backbone.dictionaries.items()}
        )
    assert all(entries.any() for entries in saved[0].values())
    torch.testing.assert_close(saved[0], saved[1], atol=0, rtol=0)
    assert [kind for kind in saved[2] if torch.equal(saved[1][kind], saved[2][kind])] == ["room"]
