"""Filling GOAT's dictionaries: from published files, from words, by clustering. Shapes: N examples, Z entries."""

import base64
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_text
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.policies.goat.adjustments import STREAMS, Dictionary
from habitat_sdb.policies.tokenizer import InstructionTokenizer

if TYPE_CHECKING:
    from habitat_sdb.policies.goat.policy import Goat

# Model-written. An entry is a word, or several that name one of Matterport3D's object categories.
_WORDS = {
    "direction": (
        "left right straight forward ahead back around up down upstairs downstairs into out through past across along "
        "toward|towards between behind beside before after near inside outside enter exit leave cross climb turn face "
        "pass stop wait"
    ),
    "landmark": (
        "wall floor ceiling door|doorway window stair|stairway|staircase|step railing|banister column|pillar beam "
        "chair|armchair sofa|couch stool seat|bench bed cushion|pillow table|desk counter|countertop|island "
        "cabinet|cupboard|wardrobe dresser|drawer|nightstand shelf|shelves|bookshelf|bookcase picture|painting|photo "
        "mirror curtain|drape blind plant|flower|tree lamp|light|chandelier tv|television|screen fireplace sink toilet "
        "bathtub|tub|bath shower towel fridge|refrigerator|oven|stove|washer|dryer treadmill clothes rug|carpet "
        "piano|vase|clock|statue|sculpture"
    ),
}
_BATCH = 128
_ITERATIONS = 20


@torch.no_grad()
def fill_words(goat: "Goat", tokenizer: InstructionTokenizer, texts: Sequence[str]) -> None:
    """Fills the direction and landmark dictionaries. An entry is its word's mean encoding over these texts."""
    device = goat.dictionary_members.device
    kinds = [kind for kind in _WORDS if kind in goat.dictionaries]
    entries = [(kind, entry) for kind in kinds for entry in _WORDS[kind].split()]
    row_of = {word: row for row, (_, entry) in enumerate(entries) for word in entry.split("|")}
    row_of |= {word + end: row for word, row in row_of.items() if entries[row][0] == "landmark" for end in ("s", "es")}
    sums_ZH = torch.zeros(len(entries), goat.evidence_width, device=device)
    count_Z = torch.zeros(len(entries))
    ordered = sorted(texts, key=len)
    for start in range(0, len(ordered), _BATCH):
        batch = ordered[start : start + _BATCH]
        tokens_BLH = goat.text(*tokenizer(batch, device))
        found = []
        for episode, text in enumerate(batch):
            token_at = tokenizer.encode(text).char_to_token
            for word in re.finditer(r"\w+", text):
                row = row_of.get(word[0].lower())
                token = token_at(word.start())
                if row is not None and token is not None and token < tokens_BLH.size(1):
                    found.append((row, episode, token))
        row_N, episode_N, token_N = torch.tensor(found, dtype=torch.long, device=device).view(-1, 3).T
        sums_ZH.index_add_(0, row_N, tokens_BLH[episode_N, token_N])
        count_Z += row_N.bincount(minlength=len(entries)).cpu()
    for kind in kinds:
        own_Z = torch.tensor([own == kind for own, _ in entries])
        goat.dictionaries[kind].fill(sums_ZH.cpu()[own_Z] / count_Z[own_Z, None].clamp_min(1), count_Z[own_Z])


def cluster(points_ND: Tensor, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Returns the centres that k-means finds, and each point's cluster. With too few points, each is a centre."""
    from scipy.cluster.vq import kmeans2

    if len(points_ND) <= count:
        return points_ND, torch.arange(len(points_ND))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of an empty cluster, whose entry is then left out
        centres_ZD, label_N = kmeans2(points_ND.numpy(), count, _ITERATIONS, minit="points", seed=rng)
    return torch.from_numpy(centres_ZD), torch.from_numpy(label_N).long()


def fill_front_doors(goat: "Goat", pooled: Sequence[Tensor], rng: np.random.Generator) -> None:
    """Clusters each stream's pooled vectors, keeps some members of each cluster, and makes one the entry."""
    for stream, members_ZKH, points_NH in zip(STREAMS, goat.dictionary_members, pooled, strict=True):
        _, label_N = cluster(points_NH, len(members_ZKH), rng)
        for label in label_N.unique():
            own_NH = points_NH[label_N == label]
            members_ZKH[label] = own_NH[np.resize(rng.permutation(len(own_NH)), members_ZKH.size(1))]
        if stream in goat.dictionaries:
            goat.dictionaries[stream].fill(members_ZKH[:, 0], label_N.bincount(minlength=len(members_ZKH)).clamp_max(1))


def redraw_front_doors(goat: "Goat", rng: np.random.Generator) -> None:
    """Replaces each entry of the front doors' dictionaries with a random member of its cluster."""
    for stream, members_ZKH in zip(STREAMS, goat.dictionary_members, strict=True):
        drawn_Z = rng.integers(members_ZKH.size(1), size=len(members_ZKH))
        if stream in goat.dictionaries:
            goat.dictionaries[stream].entries.copy_(members_ZKH[np.arange(len(drawn_Z)), drawn_Z])


def read_published(goat: "Goat", data: DataFolder, seed: int) -> None:
    """Fills the dictionaries from whichever of the reference's three kinds of file the settings name."""
    config = goat.config
    dictionaries = goat.dictionaries
    if config.image_dictionary:
        path = data.features(config.image_dictionary)
        _fill(dictionaries["room"], "room", path, _rows(path, 3))
    if config.text_dictionary:
        path = data.features(config.text_dictionary)
        rows = _rows(path, 4)
        for kind in _WORDS.keys() & dictionaries.keys():
            _fill(dictionaries[kind], kind, path, [row for row in rows if row[0] == kind])
    if config.front_dictionary:
        path = data.features(config.front_dictionary)
        rows = _rows(path, 4)
        pooled = [_vectors(path, rows, column, config.width) for column in (1, 2, 3)]
        fill_front_doors(goat, pooled, np.random.default_rng(seed))


def _fill(dictionary: Dictionary, kind: str, path: Path, rows: list[list[str]]) -> None:
    capacity, width = dictionary.entries.shape
    if not 0 < len(rows) <= capacity:
        raise UserError(f"{path} has {len(rows)} {kind} entries, where this policy holds 1 to {capacity}.")
    priors = [row[-1] for row in rows]
    if not all(re.fullmatch(r"\d*\.?\d+([eE]-\d+)?", prior) for prior in priors):
        raise UserError(f"{path}: each row must end in its entry's probability.")
    dictionary.fill(_vectors(path, rows, -2, width), torch.tensor(list(map(float, priors))))


def _rows(path: Path, columns: int) -> list[list[str]]:
    rows = [line.strip().split("\t") for line in read_text(path).splitlines() if line.strip()]
    if not rows or any(len(row) != columns for row in rows):
        raise UserError(f"{path} must have {columns} tab-separated columns. Is it whole, and the right dictionary?")
    return rows


def _vectors(path: Path, rows: list[list[str]], column: int, width: int) -> Tensor:
    try:
        values = np.stack([np.frombuffer(base64.b64decode(row[column]), np.float32).reshape(width) for row in rows])
        return torch.from_numpy(np.asarray_chkfinite(values))
    except ValueError as error:
        raise UserError(f"{path}: each entry must be {width} finite float32 values in base64 ({error}).") from error
