"""Operations on delimiters: the fixed text around names and values, with `${...}` placeholders."""

import re
from collections.abc import Iterator

NAME = "${name}"
ID = "${id}"
INDEX = "${index}"
KEY = "${key}"
TYPE = "${type}"
# The capturing group makes `split` return the placeholders too.
PLACEHOLDER_PATTERN = re.compile(r"(\$\{(?:name|id|index|key|type)\})")
ID_PATTERN = r"[0-9A-Za-z_.:\-]{1,64}"
INDEX_PATTERN = "[0-9]{1,6}"

_TAG_PATTERN = re.compile(r"<[^<>\n$]{1,60}>|\[/?[A-Z][A-Z_ ]{2,40}\]")
_ATOM_PATTERN = re.compile(rf"{PLACEHOLDER_PATTERN.pattern}|{_TAG_PATTERN.pattern}|[0-9]+|[^\W0-9]+|\s|.")


def is_tag(text: str) -> bool:
    """Return whether `text` is one tag, such as `<|end|>`, `</call>` or `[ARGS]`."""
    return _TAG_PATTERN.fullmatch(text) is not None


def split_atoms(text: str) -> list[str]:
    """Split `text` into placeholders, tags, words, numbers and single characters."""
    return [match[0] for match in _ATOM_PATTERN.finditer(text)]


def get_literal_prefix(delimiter: str) -> str:
    """Return the text before the first placeholder."""
    return PLACEHOLDER_PATTERN.split(delimiter, maxsplit=1)[0]


def get_leading_whitespace(text: str) -> str:
    return text.removesuffix(text.lstrip())


def fill_placeholders(delimiter: str, **values: str) -> str:
    """Replace the placeholders that `values` names, and keep the others."""

    def replace_placeholder(match: re.Match[str]) -> str:
        name = match[0].removeprefix("${").removesuffix("}")
        return values.get(name, match[0])

    return PLACEHOLDER_PATTERN.sub(replace_placeholder, delimiter)


def iter_closing_forms(delimiter: str) -> Iterator[str]:
    """Yield the stripped `delimiter` and each prefix that ends with a tag, where the model may emit EOS."""
    prefix = ""
    for atom in split_atoms(delimiter.strip()):
        prefix += atom
        if is_tag(atom) or prefix == delimiter.strip():
            yield prefix
