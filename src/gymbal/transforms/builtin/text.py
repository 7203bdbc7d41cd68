"""`Tokenize`: text as integers."""

from __future__ import annotations

import re
import reprlib
import string
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import MultiDiscrete

from gymbal.arrays.backend import Array, Tensor, to_host
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.text import is_text
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.samples import as_text
from gymbal.transforms.spaces import Space, require_small

_MARKS = re.escape(string.punctuation.replace("_", ""))
_WORD = re.compile(rf"[^\s{_MARKS}]+|\S")


class Tokenize(Transform):
    """Turns each string into `length` int64 numbers in a NumPy array: those of its words, and then zeros.

    Words are split at white space, and each ASCII punctuation mark but `_` is a word. Case matters. The
    inverse joins the words with spaces.

    Args:
        keys: The texts, each one string or a list or array of them.
        vocabulary: The words, which are numbered from 1.
        length: The number of tokens for each text.
        unknown: The entry of the vocabulary that stands for all other words. Without it they are refused.
        truncate: Whether a longer text is cut. Otherwise it is refused.

    >>> Tokenize("task", ["go", "left", "right", ","], 5)({"task": "go right, left"})["task"].tolist()
    [1, 3, 4, 2, 0]
    """

    inverse_kind = "lossy"
    takes_text = True

    def __init__(
        self,
        keys: Keys,
        vocabulary: Sequence[str],
        length: int,
        *,
        unknown: str | None = None,
        truncate: bool = False,
    ) -> None:
        super().__init__(keys)
        self._length, self._truncates = check_int("length", length, 1), truncate
        require_small((self._length,))
        if not isinstance(vocabulary, list | tuple) or not all(isinstance(x, str) for x in vocabulary):
            raise UsageError(f"vocabulary must be a list of words, not {reprlib.repr(vocabulary)}")
        self._words = ["", *vocabulary]
        self._numbers: dict[str, int] = {}
        for number, word in enumerate(vocabulary, 1):
            if word != unknown and not _WORD.fullmatch(word):
                raise UsageError(f"{word!r} is not one word, so list its parts: {_WORD.findall(word)}")
            if self._numbers.setdefault(word, number) != number:
                raise UsageError(f"the vocabulary has {word!r} twice")
        if unknown is not None and unknown not in vocabulary:
            raise UsageError(f"unknown must be an entry of the vocabulary, not {unknown!r}")
        self._unknown = 0 if unknown is None else self._numbers[unknown]

    def space(self, space: Space, key: str) -> Space:
        if not is_text(space):
            raise UsageError(f"Tokenize takes text, but {key} is {space}")
        return MultiDiscrete(np.full(self._length, len(self._words)))

    def forward(self, x: Tensor, key: str) -> Array:
        texts = as_text(x, key)
        known = {text: self._tokens(text, key) for text in dict.fromkeys(texts.flat)}
        return np.array([known[text] for text in texts.flat], np.int64).reshape(*texts.shape, self._length)

    def backward(self, y: Tensor, key: str) -> Array:
        tokens = to_host(y)
        if tokens.dtype.kind not in "iu" or not np.all((tokens >= 0) & (tokens < len(self._words))):
            raise UsageError(f"{key} must be integers from 0 to {len(self._words) - 1}")
        rows = tokens.reshape(-1, tokens.shape[-1]).tolist()
        texts = [" ".join(self._words[token] for token in row if token) for row in rows]
        return np.array(texts, object).reshape(tokens.shape[:-1])

    def check_env(self, spec: Spec | None) -> None:
        if spec is None:
            raise UsageError(
                "Tokenize cannot be exported, since the graph takes only numbers: run it in a pipeline of "
                "its own before the graph, and export the other transforms, bound to its `output_spaces`"
            )

    def _tokens(self, text: str, key: str) -> list[int]:
        words = _WORD.findall(text)
        if len(words) > self._length and not self._truncates:
            raise UsageError(
                f"{key} has {len(words)} words in {reprlib.repr(text)}, but Tokenize has room for "
                f"{self._length}: raise its length, or pass truncate=True"
            )
        tokens = [self._numbers.get(word, self._unknown) for word in words[: self._length]]
        if 0 in tokens:
            missing = list(dict.fromkeys(word for word in words if word not in self._numbers))
            raise UsageError(
                f"{key} has the words {reprlib.repr(missing)}, which Tokenize's vocabulary lacks: add them, "
                "or name the entry that stands for all others as `unknown`"
            )
        return tokens + [0] * (self._length - len(tokens))
