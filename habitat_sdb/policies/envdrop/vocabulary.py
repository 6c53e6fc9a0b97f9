"""The word-level tokenizer that released EnvDrop weights were trained with."""

from collections.abc import Sequence

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

_START = "<BOS>"
_PUNCTUATION = r"[!-/:-@\[-`{-~]"


def word_tokenizer(words: Sequence[str]) -> Tokenizer:
    """Returns the reference's tokenizer, given the lines of its train_vocab.txt."""
    ids = {word: index for index, word in enumerate([*words, _START])}
    tokenizer = Tokenizer(models.WordLevel(ids, "<UNK>"))
    tokenizer.normalizer = normalizers.Lowercase()
    # Words, and whatever lies between two of them. A run of punctuation alone falls apart, unless it is all full stops.
    pieces = pre_tokenizers.Split(Regex(r"\w+|[^\w\s]+(?:\s+[^\w\s]+)*"), "removed", invert=True)
    marks = Regex(rf"(?:\A(?={_PUNCTUATION}+\z)(?!\.+\z)|\G(?!\A)){_PUNCTUATION}")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pieces, pre_tokenizers.Split(marks, "isolated")])
    ends = [(name, ids[name]) for name in (_START, "<EOS>")]
    tokenizer.post_processor = processors.TemplateProcessing(f"{_START} $A <EOS>", special_tokens=ends)
    return tokenizer
