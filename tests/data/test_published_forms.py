"""Annotations and features as their publishers name and lay them out."""

import gzip
import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_records
from habitat_sdb.common.hub import model_file
from habitat_sdb.configs.data import BenchmarkConfig, DataConfig
from habitat_sdb.configs.datasets import REGISTERED
from habitat_sdb.configs.loading import load_config
from habitat_sdb.configs.paths import pin_paths
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.benchmarks.splits import load_training_split, read_episodes, split_caveats
from habitat_sdb.data.benchmarks.token_ids import text_of
from habitat_sdb.data.episodes import Target
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.data.houses import House
from habitat_sdb.vision.stored import StoredFeatures
from tests.data.hallways import VIEWPOINTS, continuous, path_record, write, write_features, write_graph, write_hallways
from tests.helpers import CPU

RXR = {"instruction_id": 31, "instruction": "Go on.", "language": "en-US"}
SOON = {"instructions": [{"full": "A lamp."}]}
WALK_ON = [101, 3328, 2006, 1012, 102]


@pytest.fixture
def data(tmp_path):
    return write_hallways(tmp_path)


@pytest.mark.parametrize(
    ("dataset", "split", "place", "fields"),
    [
        ("r2r", "val_seen", "R2R/annotations/R2R_val_seen_roberta_enc.json", {}),
        ("r2r", "val_seen", "datasets/R2R/annotations/R2R_val_seen_enc_xlmr.json", {}),
        ("r2r", "a_enc.jsonl", "datasets/R2R/annotations/pretrain_map/a_enc.jsonl", {}),
        ("r2r", "NavGPT_train_v1.json", "datasets/NavGPT-Instruct/NavGPT_train_v1.json", {}),
        ("reverie", "test", "datasets/REVERIE/annotations/REVERIE_test_roberta_enc.json", {"id": "1"}),
        ("rxr", "val_seen", "datasets/R2R/annotations/RxR/rxr_val_seen_guide.jsonl", RXR),
        ("rxr", "val_seen", "RxR/annotations/rxr_val_seen_guide_enc_xlmr.jsonl", RXR),
        ("rxr", "test", "datasets/rxr/rxr_test_standard_public_guide.jsonl", RXR),
        ("soon", "test", "SOON/annotations/bert_enc/test_v2_enc.jsonl", SOON),
    ],
)
def test_a_published_file_is_found_where_it_lies(data, tmp_path, dataset, split, place, fields):
    # DUET's folder also has an older test split, which the leaderboard does not score.
    write(tmp_path / "SOON/annotations/bert_enc/test_enc.jsonl", [])
    file = write(tmp_path / place, [path_record(**fields)])
    assert data.annotations(dataset, split) == file and len(read_episodes(data, dataset, split)) == 1


@pytest.mark.parametrize("place", ["R2R/annotations/R2R_test_enc.json", "datasets/R2R_VLNCE_v1-3/test/test.json"])
def test_the_first_data_folder_wins_whatever_its_layout(tmp_path, place):
    files = {"theirs": write(tmp_path / "theirs" / place, []), "ours": tmp_path / "ours/datasets/r2r/R2R_test.json"}
    write(files["ours"], [])
    for order in (["theirs", "ours"], ["ours", "theirs"]):
        data = DataFolder(DataConfig([str(tmp_path / name) for name in order]))
        assert data.annotations("r2r", "test") == files[order[0]]


def test_a_split_is_not_read_from_its_backup_and_two_equal_files_are_both_named(data, tmp_path, monkeypatch):
    monkeypatch.setitem(REGISTERED, "errands", "r2r")
    folder = tmp_path / "datasets/errands"
    for ending in ("backup.json", "bak", "json", "json.gz", "json.bak", "json~"):
        write(folder / f"val.{ending}", [])
    assert data.annotations("errands", "val") == folder / "val.json"
    write(folder / "val.csv", [])
    with pytest.raises(UserError, match=r"val\.csv, val\.json\. Keep only one"):
        data.annotations("errands", "val")
    for release in ("v1-2", "v1-3"):
        write(tmp_path / f"datasets/r2r/R2R_VLNCE_{release}_test.json", [])
    with pytest.raises(UserError, match=r"v1-2_test\.json, R2R_VLNCE_v1-3"):
        data.annotations("r2r", "test")


def test_a_missing_split_lists_those_that_are_there(data, tmp_path):
    for name in ("R2R_train_enc.json", "R2R_val_seen_roberta_enc.json.gz", "R2R_test.json"):
        write(tmp_path / "R2R/annotations" / name, [])
    with pytest.raises(UserError, match=r"The splits there are test, train, val_seen\.$"):
        data.annotations("r2r", "val")


@pytest.mark.parametrize(
    ("houses", "scan", "place"),
    [
        ("matterport3d", "hall", "v1/tasks/mp3d/hall/hall.glb"),
        ("matterport3d", "hall", "scene_datasets/mp3d_example/hall/hall.glb"),
        ("gibson", "Oakfield", "scene_datasets/gibson/Oakfield.glb"),
        ("hm3d", "00007-hall", "scene_datasets/hm3d/train/00007-hall/hall.basis.glb"),
    ],
)
def test_a_published_scene_is_found_alone_and_in_a_mixed_set(data, tmp_path, houses, scan, place):
    file = write(tmp_path / place, "")
    assert data.scene(houses, scan) == data.scene("mixed", scan) == file


@pytest.mark.parametrize(
    ("split", "place"),
    [
        ("val_unseen", "datasets/R2R_VLNCE_v1-2_preprocessed/val_unseen/val_unseen.json.gz"),
        ("val_unseen", "R2R_VLNCE_v1-3/val_unseen/val_unseen.json.gz"),
        (None, "mine.json.gz"),
    ],
)
def test_continuous_episodes_snap_to_a_connected_walk_and_say_so(tmp_path, split, place):
    """A viewpoint behind a wall lies nearest to the start, and is joined only to the far end."""
    hall = write_hallways(tmp_path).house("hall")
    joined = np.pad(hall.joined_NN, (0, 1))
    joined[[4, 5], [5, 4]] = True
    write_graph(tmp_path, House("hall", [*VIEWPOINTS, "behind"], np.vstack([hall.position_N3, [1, 0, 1.5]]), joined))
    data = DataFolder(DataConfig([str(tmp_path)]))
    (file := tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(gzip.compress(json.dumps(continuous([(0.55, 0), (0, 2), (0, 6)])).encode()))
    assert read_episodes(data, "r2r", split or str(file))[0].path == (0, 1, 2, 3)
    assert "on the graph" in split_caveats(data, "r2r", split or str(file))[0]
    with pytest.raises(UserError, match="strays"):
        read_episodes(data, "r2r", str(write(tmp_path / "far.json", continuous([(0, 0), (9, 9)]))))


def test_generated_instructions_are_marked_and_typed_ones_are_not(data, tmp_path):
    write(tmp_path / "datasets/added/hall_train.json", [path_record(), path_record(2, generated="template")])
    write(tmp_path / "datasets/added/hall_val.json", [path_record()])
    assert "Generated" in split_caveats(data, "rxr", "hall_train")[0] and not split_caveats(data, "rxr", "hall_val")


@pytest.mark.parametrize("instruction", ["Go on.", ["Go on."]])
def test_an_identical_repeat_counts_once_and_only_training_takes_another(data, tmp_path, instruction):
    record = path_record(instr_id="1_2", instruction=instruction, instructions=[])
    split = str(write(tmp_path / "subset.json", [record, record]))
    assert [(e.instr_id, e.instruction) for e in read_episodes(data, "r2r", split)] == [("1_2", "Go on.")]
    write(tmp_path / "subset.json", [record, record | {"heading": 1}])
    with pytest.raises(UserError, match="repeats the episodes 1_2"):
        read_episodes(data, "r2r", split)
    assert len(load_training_split(data, BenchmarkConfig(), split)) == 2


@pytest.mark.parametrize(
    ("record", "named"),
    [
        (path_record(midstop="v3"), "R2R-Back"),
        ({"inst_idx": 1, "scan": "hall", "dialog_history": [], "planner_path": VIEWPOINTS}, "dialogue"),
        (path_record(objId=3), "Read it as reverie"),
        (path_record(bboxes=[], **SOON), "Read it as soon"),
        (path_record(**RXR), "Read it as rxr"),
    ],
)
def test_another_benchmarks_file_is_refused_as_that(data, tmp_path, record, named):
    with pytest.raises(UserError, match=named):
        read_episodes(data, "r2r", str(write(tmp_path / "theirs.json", [record])))
    quoting = path_record(instructions=[json.dumps(record)])
    assert read_episodes(data, "r2r", str(write(tmp_path / "ours.json", [quoting])))


def test_rxr_ce_and_r4r_under_r2rs_name_may_train_but_not_score(data, tmp_path):
    joined = [path_record(first_path_id=2)]
    rxr_ce = continuous([(0, 0), (0, 2)], instruction_id="5", language="en-US")
    for content, named in ((rxr_ce, "RxR-CE"), (joined, "read it as r4r")):
        write(tmp_path / "datasets/r2r/R2R_val_seen.json", content)
        with pytest.raises(UserError, match=named):
            read_episodes(data, "r2r", "val_seen")
        assert load_training_split(data, BenchmarkConfig(), "val_seen")
    assert read_episodes(data, "r2r", str(write(tmp_path / "R4R_val_seen.json", joined)))


def test_boxes_of_another_release_may_train_but_not_score(data, tmp_path, cli):
    write(
        tmp_path / "datasets/reverie/BBoxes.json", {"hall_v2": {"12": {"visible_pos": [1], "bbox2d": [[1, 1, 9, 9]]}}}
    )
    write(tmp_path / "datasets/reverie/REVERIE_val_seen.json", [path_record(objId=12)])
    with pytest.raises(UserError, match=r"BBoxes\.json do not fit the annotations"):
        read_episodes(data, "reverie", "val_seen")
    assert load_training_split(data, BenchmarkConfig("reverie"), "val_seen")[0].target.viewpoints == (2,)
    write(tmp_path / "datasets/reverie/REVERIE_train.json", [path_record(objId=12)])
    file = write(tmp_path / "p.json", [{"instr_id": "1_12_0", "trajectory": [["v0"]], "predObjId": 12}])
    assert "do not fit" in cli("score", file, "--dataset", "reverie", "--split", "train", "--data", tmp_path)[1]


def test_duets_pretraining_records_need_only_token_ids(data, tmp_path):
    record = {"instr_id": "5_12_0", "scan": "hall", "path": VIEWPOINTS, "instr_encoding": WALK_ON}
    split = str(write(tmp_path / "r2r.jsonl", [record | {"heading": 0.5}]))
    assert load_training_split(data, BenchmarkConfig(), split)[0].instruction == "walk on ."
    split = str(write(tmp_path / "reverie.jsonl", [record | {"pos_vps": ["v3", "v4"]}]))
    assert load_training_split(data, BenchmarkConfig("reverie"), split)[0].target == Target((3, 4), ("12", "12"))
    split = str(write(tmp_path / "other.jsonl", [record | {"heading": 0, "instr_encoding": [7, 8]}]))
    with pytest.raises(UserError, match="neither BERT's nor RoBERTa's"):
        load_training_split(data, BenchmarkConfig(), split)


def test_real_token_ids_come_back_from_their_text(real_root):
    records = read_records(real_root / "extra" / "R2R_val_seen_enc.json.gz", dict)
    bert = Tokenizer.from_file(str(model_file("google-bert/bert-base-uncased", "tokenizer.json")))
    roberta = Tokenizer.from_file(str(model_file("FacebookAI/roberta-base", "tokenizer.json")))
    for record in records:
        for ids in record["instr_encodings"]:
            assert bert.encode(text_of(ids)).ids == ids
        assert text_of(roberta.encode(record["instructions"][0]).ids) == record["instructions"][0]


@pytest.mark.parametrize(("columns", "width"), [(1512, 512), (1768, 768), (2024, 1024), (1024, 1024)])
def test_class_logits_are_not_taken_for_features(data, tmp_path, columns, width):
    write_features(tmp_path / "features/theirs.hdf5", ["hall"], width=columns)
    assert StoredFeatures(VisionConfig(source="theirs.hdf5"), data, [data.house("hall")], CPU).width == width


def test_the_papers_pretraining_finds_its_files_or_names_them(tmp_path, cli):
    write_hallways(tmp_path)
    for split in ("train", "val_seen", "val_unseen"):
        write(tmp_path / f"datasets/R2R/annotations/R2R_{split}_enc.json", [path_record()])
    write_features(tmp_path / "datasets/R2R/features/clip_vit-b16_mp3d_hm3d_gibson.hdf5", ["hall"])
    check = ["data", "check", "duet_scalevln_pretrain_r2r", "--data", tmp_path]
    missing = cli(*check)[1].splitlines()
    assert len(missing) == 4 and "model_LXRT.pth" in missing[-1]

    weights = write(tmp_path / "datasets/pretrained/LXMERT/model_LXRT.pth", "")
    config = pin_paths(load_config("duet_scalevln_pretrain_r2r", [f"data.roots=[{tmp_path}]"]))
    assert config.policy.bert == str(weights)
    for training_set in config.benchmark.mix.values():
        folder = tmp_path / "datasets/R2R/annotations/pretrain_map"
        shutil.copy(write(folder / "one.jsonl", [path_record()]), folder / training_set.split)
    assert cli(*check)[1].startswith("Ready: 6 episodes")
