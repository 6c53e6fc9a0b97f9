"""Files in the layouts that the reference code saves, with the names and shapes that it gave tests/assets."""

import json
import os
from pathlib import Path

import pytest
import torch

import habitat_sdb as sdb
from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.loading import from_settings
from habitat_sdb.configs.policies import POLICY_SCHEMAS
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.data.folder import open_data
from habitat_sdb.policies.envdrop.vocabulary import word_tokenizer
from habitat_sdb.runs.folder import RunFolder
from habitat_sdb.runs.released import open_checkpoint
from habitat_sdb.vision.feature_files import write_feature_file
from tests.helpers import CPU, seeded

ASSETS = Path(__file__).parents[1] / "assets"
WORDS = ["<PAD>", "<UNK>", "<EOS>", "the", "."]


def weights_of(policy, vocabulary):
    shapes = json.loads((ASSETS / f"reference_{policy}.json").read_text())["shapes"]
    words = ("word_embeddings.weight", "encoder.embedding.weight")
    return {n: seeded(n, [vocabulary, shape[1]] if n.endswith(words) else shape, 0.3) for n, shape in shapes.items()}


def save_duet(path, weights):
    state = {f"module.vln_bert.{name}": value for name, value in weights.items()}
    parts = {"vln_bert": state, "critic": {"state2value.0.weight": torch.zeros(1)}}
    torch.save({name: {"epoch": 8, "state_dict": part, "optimizer": {}} for name, part in parts.items()}, path)
    return path


@pytest.fixture
def r2r(tmp_path, monkeypatch):
    """The demo's episodes as R2R, with both published feature files."""
    monkeypatch.chdir(tmp_path)
    demo = open_data(DataConfig(), "demo")
    (folder := tmp_path / "data" / "R2R" / "annotations").mkdir(parents=True)
    (folder.parent / "connectivity").symlink_to(demo.roots[0] / "connectivity")
    for split in ("train", "val_seen", "val_unseen"):
        (folder / f"R2R_{split}_enc.json").symlink_to(demo.annotations("demo", split))
    for name in ("pth_vit_base_patch16_224_imagenet.hdf5", "ResNet-152-imagenet.tsv"):
        rows = [(s, v, seeded(v, (36, 12)).numpy()) for s in demo.scans() for v in demo.house(s).viewpoints]
        write_feature_file(folder.parent / "features" / name, rows, (640, 480, 60), {})
    monkeypatch.setenv("HABITAT_SDB_DATA", str(tmp_path / "data"))
    return read_episodes(demo, "demo", "train")


def test_a_released_duet_is_evaluated_and_fine_tuned_under_sdb(r2r, cli, refused, tmp_path):
    file = save_duet(tmp_path / "best_val_unseen", weights := weights_of("duet", 30522))
    report = json.loads(cli("eval", file, "eval.episodes=5", "--json")[1])
    assert (
        report["pictures"]["source"] == "pth_vit_base_patch16_224_imagenet.hdf5" and report["checkpoint"]["step"] == 7
    )
    assert "eval.other_pictures" in refused("eval", file, "vision.source=mesh")

    own = open_checkpoint(file).settings["policy"]
    sizes = [f"policy.{key}={own[key]}" for key in own if key.endswith(("width", "layers", "heads"))]
    short = ["train.iterations=1", "train.lr=0", "eval.episodes=2", f"train.init={file}"]
    assert cli("train", "duet_sdb_r2r", *sizes, *short, "--out", "run")[0] == 0
    tuned = RunFolder("run").open()[0].tensors("policy/host.")
    assert torch.equal(tuned["local_head.0.weight"], weights["local_sap_head.net.0.weight"])


def test_a_released_envdrop_gets_its_own_vocabulary(r2r, cli, refused, tmp_path):
    weights = weights_of("envdrop", len(WORDS) + 1)
    parts = {
        p: {n.removeprefix(f"{p}."): w for n, w in weights.items() if n.startswith(p)}
        for p in ("encoder", "decoder", "critic")
    }
    torch.save(
        {p: {"epoch": 1, "state_dict": s} for p, s in parts.items()},
        tmp_path / "best",
        _use_new_zipfile_serialization=False,
    )
    assert "data fetch envdrop" in refused("eval", "best")
    (tmp_path / "data/R2R/annotations/train_vocab.txt").write_text("\n".join(WORDS))
    batched, stock = (
        json.loads(cli("eval", "best", "eval.episodes=6", "--runner", r, "--json")[1]) for r in ("batched", "habitat")
    )
    assert batched["pictures"]["source"] == "ResNet-152-imagenet.tsv" and batched["tl"] == pytest.approx(stock["tl"])


@pytest.mark.parametrize(
    ("views", "objects", "benchmark", "source", "object_file"),
    [
        (512, 0, "r2r", "clip_vit-b16_mp3d_original.hdf5", None),
        (1024, 0, "r2r", "clip_vit-h14_mp3d_original.hdf5", None),
        (1024, 768, "reverie", "clip_vit-h14_mp3d_original.hdf5", "obj_gtmax_timm_imagenet_vitb16"),
        (768, 2048, "soon", "pth_vit_base_patch16_224_imagenet.hdf5", "filtered_butd_bboxes.hdf5"),
    ],
)
def test_scalevlns_checkpoints_are_told_from_duets_by_their_widths(
    views, objects, benchmark, source, object_file, tmp_path
):
    weights = weights_of("duet", 30522) | {"img_embeddings.img_linear.weight": seeded("views", (16, views))}
    if objects:
        for name, value in list(weights.items()):
            weights[name.replace("local_sap_head", "og_head").replace("img_embeddings.img_", "img_embeddings.obj_")] = (
                value
            )
        weights["img_embeddings.obj_linear.weight"] = seeded("objects", (16, objects))
    checkpoint, config = RunFolder.to_evaluate(save_duet(tmp_path / "best", weights)).open()
    assert (config.benchmark.name, config.vision.source, config.vision.objects) == (benchmark, source, object_file)
    loaded = checkpoint.model(config, CPU).policy.panorama.picture[0].weight
    assert torch.equal(loaded, weights["img_embeddings.img_linear.weight"])


def test_a_plug_in_opens_its_own_code_bases_files(tmp_path, monkeypatch):
    class Adapter(sdb.CheckpointAdapter):
        family = "Mine"

        def own_weights(self, saved):
            return saved if "their.critic" in saved else None

        def describe(self, weights, path):
            return sdb.Release("demo", {"policy.width": weights["their.critic"].size(1)}, 8, ["policy=envdrop"])

        def load(self, policy, weights, config, path):
            policy.critic[3].weight.data = weights["their.critic"]

    torch.save({"their.critic": torch.ones(1, 6)}, tmp_path / "theirs.pt")
    with pytest.raises(UserError, match="not a checkpoint of any of DUET, EnvDrop, GOAT, NavGPT-2"):
        open_checkpoint(tmp_path / "theirs.pt")
    monkeypatch.setitem(POLICY_SCHEMAS, "mine", type("Mine", (sdb.PolicyConfig,), {"checkpoint_adapter": Adapter}))
    checkpoint = open_checkpoint(tmp_path / "theirs.pt")
    model = checkpoint.model(from_settings(checkpoint.settings), CPU)
    assert model.policy.backbone.critic[3].weight.tolist() == [[1] * 6]


def test_envdrops_words_split_as_the_published_ones():
    pieces = word_tokenizer(WORDS).pre_tokenizer.pre_tokenize_str("wait... go!? it's far. . stop")
    assert [piece for piece, _ in pieces] == ["wait", "...", "go", "!", "?", "it", "'", "s", "far", ". .", "stop"]


def test_missing_and_unexpected_keys_are_listed(tmp_path):
    weights = weights_of("duet", 30522)
    weights["stray.weight"] = weights.pop("global_sap_head.net.3.bias")
    checkpoint, config = RunFolder.to_evaluate(save_duet(tmp_path / "odd", weights)).open()
    with pytest.raises(UserError, match=r"lacks global_sap_head.net.3.bias; and it has the unexpected stray.weight"):
        checkpoint.model(config, CPU)


def test_a_file_that_would_run_code_is_refused(refused, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"vln_bert": Payload()}, tmp_path / "file.pt")
    assert "could run code" in refused("eval", tmp_path / "file.pt") and not (tmp_path / "ran").exists()
