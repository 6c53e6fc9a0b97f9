"""Instructions to token ids."""

from collections.abc import Sequence

import numpy as np
import torch
from tokenizers import BertWordPieceTokenizer, Tokenizer
from torch import Tensor

from habitat_sdb.common.hub import model_file
from habitat_sdb.configs.schema import PolicyConfig


class TextReader:
    def __init__(self, definition: str, max_tokens: int) -> None:
        """`definition` is the content of a tokenizer.json; checkpoints carry it."""
        self.definition = definition
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._max_tokens = max_tokens

    @classmethod
    def from_config(cls, config: PolicyConfig) -> "TextReader":
        if config.tokenizer != "demo":
            return cls(model_file(config.tokenizer, "tokenizer.json").read_text("utf-8"), config.max_tokens)
        from habitat_sdb.data.generated.phrases import vocabulary

        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *vocabulary()]
        tokenizer = BertWordPieceTokenizer({word: index for index, word in enumerate(words)})
        return cls(tokenizer.to_str(), config.max_tokens)

    @property
    def vocabulary_size(self) -> int:
        return self._tokenizer.get_vocab_size()

    def __call__(self, texts: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """Ids and their mask, (B, L). Long lists are cut, end token and all, as released weights expect."""
        rows = [self._tokenizer.encode(text).ids[: self._max_tokens] for text in texts]
        ids_BL = np.full((len(rows), max(map(len, rows))), -1)
        for padded, row in zip(ids_BL, rows, strict=True):
            padded[: len(row)] = row
        ids = torch.from_numpy(ids_BL).to(device)
        return ids.clamp_min(0), ids >= 0
