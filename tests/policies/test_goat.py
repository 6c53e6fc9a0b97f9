import base64
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.policies.duet.foreign_weights import load_language_model
from habitat_sdb.policies.goat.config import GoatConfig
from habitat_sdb.policies.goat.dictionaries import fill_words
from habitat_sdb.policies.goat.policy import Goat
from habitat_sdb.policies.tokenizer import InstructionTokenizer
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.log import read_log
from habitat_sdb.runs.released import open_checkpoint
from tests.helpers import CPU, assert_walks_like, make_env, random_episodes, reference_weights, seeded, tiny_model

REFERENCE = json.loads((Path(__file__).parents[1] / "assets" / "reference_goat.json").read_text())
SIZES = {"room": 5, "direction": 6, "landmark": 7, "text": 4, "local": 4, "global": 4}


def encoded(vector):
    return base64.b64encode(vector.numpy().tobytes()).decode()


@pytest.fixture
def released(tmp_path):
    """A checkpoint and its three dictionaries, in the reference's layouts."""
    state = {f"vln_bert.{name}": value for name, value in reference_weights(REFERENCE).items()}
    torch.save({"vln_bert": {"epoch": 1, "state_dict": state}}, tmp_path / "best")
    entries = {kind: [encoded(row) for row in seeded(kind, (count, 16))] for kind, count in SIZES.items()}
    rows = {
        "image_z_dict_clip_50": [["a room", z, (n + 1) / 15] for n, z in enumerate(entries["room"])],
        "r2r_z_instr_dict": [[kind, "a word", z, 0.1] for kind in ("direction", "landmark") for z in entries[kind]],
        "r2r_cfp_features": [
            [0, *three] for three in zip(entries["text"], entries["local"], entries["global"], strict=True)
        ],
    }
    (tmp_path / "features").mkdir()
    for name, table in rows.items():
        (tmp_path / "features" / f"{name}.tsv").write_text("".join("\t".join(map(str, row)) + "\r\n" for row in table))
    changes = {"data": {"roots": [str(tmp_path)]}, "policy": {"heads": 2, "max_steps": 6, "tokenizer": str(tmp_path)}}
    (tmp_path / "tokenizer.json").write_text(tiny_model().tokenizer.definition)
    return lambda: open_checkpoint(tmp_path / "best").model(
        RunFolder.to_evaluate(tmp_path / "best").open("best", changes)[1], CPU
    )


def test_a_released_checkpoint_gives_the_references_logits_in_a_batch(released, houses):
    assert_walks_like(REFERENCE, released(), make_env(houses, 16), random_episodes(houses, 4))


def test_a_dictionary_of_another_width_is_named(released, tmp_path):
    (tmp_path / "features" / "image_z_dict_clip_50.tsv").write_text(f"hall\t{encoded(torch.ones(3))}\t1.0")
    with pytest.raises(UserError, match=r"image_z_dict_clip_50.tsv: each entry must be 16"):
        released()


def test_roberta_loads_and_words_are_found_after_split_ones():
    from transformers import RobertaModel

    config = GoatConfig(text_layers=1, panorama_layers=0, cross_layers=1, adjust=False)
    tokenizer = InstructionTokenizer(config)
    goat, text = Goat(config, tokenizer.vocabulary_size, 8).eval(), "Zigzaggingly pass the Chairs."
    load_language_model(goat, config.bert, "goat")
    ids, _ = tokenizer([text], CPU)
    roberta = RobertaModel.from_pretrained(config.bert, num_hidden_layers=1).eval()
    expected = roberta(ids, position_ids=torch.arange(ids.size(1))[None]).last_hidden_state[0]
    fill_words(goat, tokenizer, [text])
    for kind, token in (("direction", "Ġpass"), ("landmark", "ĠCh")):
        dictionary, place = goat.dictionaries[kind], tokenizer.encode(text).tokens.index(token)
        torch.testing.assert_close(dictionary.entries[dictionary.shares > 0], expected[place, None], atol=1e-4, rtol=0)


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
