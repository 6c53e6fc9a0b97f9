"""Turning instructions into token ids. Shapes: B episodes, L tokens."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from tokenizers import BertWordPieceTokenizer, Encoding, Tokenizer
from torch import Tensor

from habitat_sdb.common.hub import model_file
from habitat_sdb.common.shapes import bucket, is_static
from habitat_sdb.common.transfer import upload
from habitat_sdb.configs.policies import PolicyConfig

# The lengths that a static batch is padded to. All but about one in two hundred of R2R's instructions fit 80.
_STATIC_WIDTHS = (32, 80, 200)
_CACHED_TEXTS = 1 << 15


def tokenizer_definition(name: str, with_objects: bool = False) -> str:
    """Returns the content of a model's tokenizer.json. Checkpoints carry it, so that they need no download."""
    if name != "demo":
        return model_file(name, "tokenizer.json").read_text("utf-8")
    from habitat_sdb.data.generated.phrases import object_vocabulary, vocabulary

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *vocabulary()]
    if with_objects:
        words += object_vocabulary()
    return BertWordPieceTokenizer({word: index for index, word in enumerate(words)}).to_str()


class InstructionTokenizer:
    """Tokenizes, cuts and pads batches of instructions, and caches each text's ids."""

    def __init__(self, config: PolicyConfig, definition: str | None = None) -> None:
        self.definition = definition or tokenizer_definition(config.tokenizer, bool(config.object_width))
        self._tokenizer = Tokenizer.from_str(self.definition)
        self._tokenizer.no_padding()
        # DUET cuts a long list of ids, end token and all, and its released weights expect that.
        self._tokenizer.enable_truncation(config.max_tokens + (0 if config.keeps_end_token else 1))
        self._max_tokens = config.max_tokens
        self._ids = lru_cache(_CACHED_TEXTS)(self._tokenize)

    def special_ids(self) -> tuple[int, int, int]:
        """Returns the ids of the start, end and unknown tokens."""
        first, last = self._tokenizer.encode("").ids
        return first, last, self._tokenizer.token_to_id("[UNK]") or self._tokenizer.token_to_id("<unk>") or 0

    @property
    def mask_id(self) -> int:
        """The id that hides a word in pretraining. The unknown token stands in where there is no mask token."""
        return self._tokenizer.token_to_id("[MASK]") or self._tokenizer.token_to_id("<mask>") or self.special_ids()[2]

    def pieces(self, text: str) -> Encoding:
        """Returns a text's tokens, with no start or end token."""
        return self._tokenizer.encode(text, add_special_tokens=False)

    def encode(self, text: str) -> Encoding:
        """Returns a text's tokens, between the start and end tokens."""
        return self._tokenizer.encode(text)

    def decode(self, rows: list[list[int]]) -> list[str]:
        """Returns the text of each row of ids, without special tokens."""
        return self._tokenizer.decode_batch(rows)

    @property
    def vocabulary_size(self) -> int:
        """The number of distinct ids."""
        return self._tokenizer.get_vocab_size()

    def width(self, texts: Sequence[str]) -> int:
        """Returns the number of tokens to which these texts are padded."""
        longest = max(len(self._ids(text)) for text in texts)
        return bucket(longest, _STATIC_WIDTHS, self._max_tokens) if is_static() else longest

    def __call__(self, texts: Sequence[str], device: torch.device, width: int | None = None) -> tuple[Tensor, Tensor]:
        """Returns the texts' padded ids and their mask, both (B, L)."""
        ids_BL = np.full((len(texts), width or self.width(texts)), -1)
        for padded, ids in zip(ids_BL, map(self._ids, texts), strict=True):
            padded[: len(ids)] = ids
        return upload(ids_BL.clip(0), device), upload(ids_BL >= 0, device)

    def _tokenize(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text).ids[: self._max_tokens], np.int32)
