import base64
import csv

import h5py
import numpy as np
import pytest
import torch

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.configs.vision import VisionConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.vision.panoramas import Panoramas
from habitat_sdb.vision.stored import StoredFeatures
from tests.helpers import CPU
from tests.vision.labelled import HOUSE

VALUES = np.random.default_rng(0).normal(size=(4, 36, 8)).astype(np.float32)
ROWS = [f"room\t{v}\t640\t480\t60\t{base64.b64encode(f).decode()}" for v, f in zip("abcd", VALUES, strict=True)]
HEADER = "scanId\tviewpointId\timage_w\timage_h\tvfov\tfeatures"


def read(path):
    return StoredFeatures(VisionConfig(source=str(path)), DataFolder(DataConfig()), [HOUSE], CPU).features(
        torch.arange(4)
    )


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(ROWS),
        "\ufeff" + "\r\n".join(ROWS[::-1]) + "\r\n\r\n",
        "\r".join(ROWS) + "\r",
        "\n".join([HEADER, *ROWS, ""]),
        "\n".join('"' + row.replace("\t", '"\t"') + '"' for row in ROWS),
        "\n".join(row.replace("60\t", "60\tb'") + "'" for row in ROWS),
    ],
)
def test_a_tsv_is_read_however_it_was_saved(text, tmp_path):
    (tmp_path / "f.tsv").write_bytes(text.encode())
    assert (read(tmp_path / "f.tsv").numpy() == VALUES).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join(ROWS)[:-100], "truncated"),
        ("\n".join(ROWS)[:-192], "truncated"),
        ("\n".join(ROWS[:3]), "no features for room_d"),
        ("\n".join([*ROWS, ROWS[0]]), "room_a appears twice"),
        ("\n".join(ROWS).replace("\t", ","), "line 1: expected six"),
        ("", "empty"),
    ],
)
def test_a_bad_tsv_is_named(text, message, tmp_path):
    (tmp_path / "f.tsv").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "f.tsv")


def test_duets_hdf5_loses_its_class_logits_and_bad_entries_are_named(tmp_path):
    values = np.random.default_rng(0).normal(size=(36, 1768))
    for name, last in {
        "good": values,
        "nan": values * np.nan,
        "link": h5py.ExternalLink("good.hdf5", "room_a"),
    }.items():
        with h5py.File(tmp_path / f"{name}.hdf5", "w") as file:
            for viewpoint in "abc":
                file.create_dataset(f"room_{viewpoint}", data=values, compression="gzip")
            file["room_d"] = last
    assert (read(tmp_path / "good.hdf5").numpy() == values[:, :768].astype(np.float32)).all()
    for name, message in (("nan", "not finite"), ("link", "not an array held in this file")):
        with pytest.raises(UserError, match=f"room_d.*{message}"):
            read(tmp_path / f"{name}.hdf5")


def test_an_interrupted_job_resumes_and_never_overwrites_other_features(cli, refused, tmp_path, monkeypatch):
    monkeypatch.setenv("HABITAT_SDB_CACHE_GB", "0")
    command = ["features", "demo", "vision.width=20", "--scan", "demo00", "demo01", "demo02", "--out"]
    encoded, encode = [], Panoramas.pixels

    def interruptible(self, nodes, seeds):
        encoded.append(self._house_of[nodes[0]])
        if encoded.count(2) == 1 and encoded[-1] == 2:
            raise KeyboardInterrupt
        return encode(self, nodes, seeds)

    monkeypatch.setattr(Panoramas, "pixels", interruptible)
    assert cli(*command, tmp_path / "f.tsv")[0] == 130 and not (tmp_path / "f.tsv").exists()
    done = len(encoded)
    assert cli(*command, tmp_path / "f.tsv")[0] == 0 and set(encoded[done:]) == {2}
    assert cli(*command, tmp_path / "f.hdf5")[0] == 0 and not list(tmp_path.glob("*.partial"))
    csv.field_size_limit(2**30)
    with (tmp_path / "f.tsv").open() as text, h5py.File(tmp_path / "f.hdf5") as file:
        rows = list(csv.reader(text, delimiter="\t"))
        assert len(rows) == len(file) > 26 and rows[0][2:5] == ["20", "32", "60"]
        assert all(base64.b64decode(row[5]) == file[f"{row[0]}_{row[1]}"][...].tobytes() for row in rows)
    assert "Already complete" in cli(*command, tmp_path / "f.tsv")[1]
    assert "holds other features" in refused(*command, tmp_path / "f.tsv", "vision.vfov_deg=70")
