"""The nouns of captions: which words they are, and where a caption names them."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from bfdet_ray.data.names import MAX_NAME_LENGTH, name_key, singular, split_names
from bfdet_ray.data.text import read_text
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage

MAX_NOUNS = 4000
# Verbs and adjectives end a noun phrase now and then, but in under this share of their uses.
MIN_HEAD_SHARE = 0.1
# Two words are one noun when the pair makes up these shares of the first one's uses and the second one's.
MIN_PAIR_SHARES = 0.3, 0.1

DETERMINERS = frozenset(
    re.findall(
        r"\w+",
        """a an the his her its their my your our this these those some several many few another each every any no
        one two three four five six seven eight nine ten""",
    )
)
# What may come before a noun phrase. Plurals and masses have no determiner: `on skis`, `a pair of scissors`.
OPENERS = DETERMINERS | {"of", "on", "with"}
# What may follow a noun phrase. `and` and the comma are missing because they also join adjectives.
CLOSERS = frozenset(
    re.findall(
        r"[\w.!?;]+",
        """. ! ? ; about above across against along alongside among around at atop behind below beneath beside between
        by down during for from in inside into near next of off on onto out outside over past through to toward towards
        under underneath up upon with within without is are was were has have had can will that which who while where
        when as""",
    )
)
FUNCTION_WORDS = DETERMINERS | CLOSERS
FUNCTION_WORDS |= frozenset(
    re.findall(
        r"\w+",
        """and or but nor so if than then there here it he she they we you i him them me us itself himself herself
        themselves other others all both not very too be been being do does what how together away like just also
        someone something""",
    )
)


def read_nouns(location: str) -> list[str]:
    """The distinct names in a UTF-8 file with one on each line."""
    if storage.is_folder(location) or not storage.exists(location):
        raise BFDetError(f"the noun file {location} does not exist, or is a folder")
    try:
        nouns: list[str] = split_names(read_text(location).splitlines())
    except ValueError as error:
        raise BFDetError(f"{location} must hold one noun on each line, but {error}") from None
    if not nouns:
        raise BFDetError(f"{location} lists no nouns")
    return nouns


class NounFinder:
    """Finds whole nouns, singular or plural. The longest wins, so `hot dog` does not also give `dog`."""

    def __init__(self, nouns: Iterable[str]) -> None:
        self._by_words: dict[tuple[str, ...], str] = {}
        self._by_stems: dict[tuple[str, ...], str] = {}
        self._longest: dict[str, int] = {}
        for noun in nouns:
            if words := _words(noun):
                stems = _stems(words)
                self._by_words.setdefault(words, noun)
                self._by_stems.setdefault(stems, noun)
                self._longest[stems[0]] = max(len(words), self._longest.get(stems[0], 0))

    def find(self, caption: str) -> Iterator[str]:
        words = _words(caption)
        stems = _stems(words)
        free = 0
        for start, stem in enumerate(stems):
            if start < free or stem not in self._longest:
                continue
            for end in range(min(start + self._longest[stem], len(words)), start, -1):
                # The spelling comes first, for a list that has both `glass` and `glasses`.
                if noun := self._by_words.get(words[start:end]) or self._by_stems.get(stems[start:end]):
                    yield noun
                    free = end
                    break


def derive_nouns(captions: Sequence[str]) -> list[str]:
    """The words and fixed pairs of words that often end a noun phrase in English captions, the commonest first."""
    uses: Counter[tuple[str, ...]] = Counter()
    endings: Counter[tuple[str, ...]] = Counter()
    for caption in captions:
        words = _words(caption)
        uses.update(zip(words))
        uses.update(pairwise(words))
        for phrase in _noun_phrases(words):
            endings.update({phrase[-1:], phrase[-2:]})
    heads: Counter[tuple[str, ...]] = Counter()
    for words, count in endings.items():
        heads[_stems(words)] += count
    spellings: dict[tuple[str, ...], Counter[tuple[str, ...]]] = defaultdict(Counter)
    for words, count in uses.items():
        if len(words) == 1 or _stems(words) in heads:
            spellings[_stems(words)][words] = count

    # Once in under 1,000 captions, and four times in COCO's 590,000.
    least = max(1, int(math.log10(max(1, len(captions)))) - 1)
    kept = []
    for stems, count in heads.items():
        total = spellings[stems].total()
        if len(stems) == 1:
            enough = count >= max(least, MIN_HEAD_SHARE * total) and len(stems[0]) > 1
        else:
            shares = zip(stems, MIN_PAIR_SHARES, strict=True)
            fixed = all(total >= share * spellings[(stem,)].total() for stem, share in shares)
            enough = fixed and count >= max(least + 1, MIN_HEAD_SHARE * total)
        if enough:
            # The singular, unless it is a slip (`scissor`) or no word (`bu`).
            usual = stems if spellings[stems][stems] >= total / 5 else min(spellings[stems].items(), key=_commonest)[0]
            kept.append((usual, total))
    return [" ".join(words) for words, _ in sorted(kept, key=_commonest)[:MAX_NOUNS]]


def _commonest(counted: tuple[tuple[str, ...], int]) -> tuple[int, tuple[str, ...]]:
    return -counted[1], counted[0]


def _noun_phrases(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The one to three words between an opener and a closer, unless one of them may be the verb."""
    start = None
    for end, word in enumerate((*words, ".")):
        if word in FUNCTION_WORDS or not word.isalpha() or len(word) > MAX_NAME_LENGTH // 4:
            if start is not None and word in CLOSERS and 1 <= end - start <= 3:
                phrase = words[start:end]
                # `a man riding on`, `a dog sits on` and `two dogs sit on`.
                inflected = any(part.endswith(("ing", "ed")) for part in phrase[1:])
                if len(phrase) == 1 or not (inflected or any(map(_is_plural, phrase))):
                    yield phrase
            start = end + 1 if word in OPENERS else None


def _is_plural(word: str) -> bool:
    return singular(word) != word and not word.endswith(("us", "is"))


def _words(text: str) -> tuple[str, ...]:
    """Words and punctuation. A hyphen is a space."""
    return tuple(re.findall(r"\w+|[^\w\s-]", name_key(text)))


def _stems(words: tuple[str, ...]) -> tuple[str, ...]:
    # `his` is not the plural of `hi`.
    return tuple([word if word in FUNCTION_WORDS else singular(word) for word in words])
