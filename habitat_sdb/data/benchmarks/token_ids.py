"""The text of an instruction that a file holds only as token ids, as DUET's pretraining files may."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from habitat_sdb.common.hub import model_file

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# The start and end tokens tell which tokenizer made the ids.
_TOKENIZERS = {101: ("google-bert/bert-base-uncased", 102), 0: ("FacebookAI/roberta-base", 2)}
_UNKNOWN = "has only token ids, which are neither BERT's nor RoBERTa's. Give it its `instruction` as text"


def text_of(ids: Sequence[int]) -> str:
    """Returns a text that the same tokenizer turns back into these ids. Raises ValueError for another's ids."""
    if ids[0] not in _TOKENIZERS:
        raise ValueError(_UNKNOWN)
    name, end = _TOKENIZERS[ids[0]]
    tokenizer, size = _tokenizer(name)
    if min(ids) < 0 or max(ids) >= size:
        raise ValueError(_UNKNOWN)
    # A list that was cut short has no end token, and a padded one goes on after it.
    last = ids.index(end) if end in ids else len(ids)
    return tokenizer.decode(ids[1:last], skip_special_tokens=False)


@cache
def _tokenizer(name: str) -> tuple["Tokenizer", int]:
    from tokenizers import Tokenizer, decoders

    tokenizer = Tokenizer.from_file(str(model_file(name, "tokenizer.json")))
    if isinstance(tokenizer.decoder, decoders.WordPiece):
        # Its cleaning up would turn "do not" into "don't".
        tokenizer.decoder = decoders.WordPiece(cleanup=False)
    return tokenizer, tokenizer.get_vocab_size()
