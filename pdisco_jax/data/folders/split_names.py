"""Which split a folder's name or a table's cell means."""

import re

_MENTION = re.compile(
    r"(?<![a-z])(?P<word>train(ing)?(.?val)?|val(id(ation|ate)?)?|dev|test(ing)?|eval(uation)?|h[eo]ld.?out)"
    r"(.?(data.?set|set|data|split|images|imgs|photos))?(?![a-z])"
)
_SPLITS = {"tr": "train", "va": "validation", "de": "validation"}


def mention_in(name: str) -> tuple[str, str] | None:
    """The split that a name mentions, as `cars_train2017` and `TestData` do, and the name's other letters."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    if not (found := _MENTION.search(words)):
        return None
    return _SPLITS.get(found["word"][:2], "test"), re.sub(r"[\W\d_]", "", _MENTION.sub("", words))


def split_named(name: str) -> str | None:
    """The split, if the name says nothing else."""
    split, rest = mention_in(name) or (None, "")
    return None if rest else split
