"""A name for each token, as a reader would know it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


def token_names(
    tokenizer: Any, ids: Sequence[int], text_of: Callable[[int], str] | None = None
) -> list[str]:
    """`text_of` gives the characters that the token at an index came from."""
    names = []
    for index, piece in enumerate(tokenizer.convert_ids_to_tokens(list(ids))):
        if piece is None:  # a model may have more embeddings than its tokenizer has tokens
            names.append(f"#{ids[index]}")
            continue
        token = tokenizer.decode([ids[index]], clean_up_tokenization_spaces=False)
        if "\u2581" in piece:  # SentencePiece's space, which decoding one token drops
            token = piece.replace("\u2581", " ")
        elif "\ufffd" in token and text_of:  # part of a character: show all of it
            token = text_of(index)
        names.append(token)
    return names


def has_vocabulary(tokenizer: Any) -> bool:
    """Without its files, a tokenizer loads with nothing but its special tokens."""
    return len(tokenizer) > len(tokenizer.all_special_ids)
