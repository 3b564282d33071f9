"""Regular expressions for delimiters, which tolerate any whitespace between their parts."""

import re
from collections.abc import Iterable

from ..grammar.delimiters import (
    ID,
    ID_PATTERN,
    INDEX,
    INDEX_PATTERN,
    KEY,
    NAME,
    TYPE,
    iter_closing_forms,
    split_atoms,
)

_NAME_CHARACTER = r'[^\s<>\[\](){},;"`]'
_PLACEHOLDER_PATTERNS = {ID: ID_PATTERN, INDEX: INDEX_PATTERN, TYPE: r"(?P<type>[\w.\-]{0,40})"}
_WHITESPACE_PATTERN = r"\s{0,40}"  # bounded, so that a stream buffers little text
_OPTIONAL_ID_ATOM = "\0"  # replaces `optional_id`, so that it is split as one atom


def convert_to_pattern(delimiter: str, optional_id: str = "") -> str:
    """Return a pattern for `delimiter`, with the groups `name`, `key` and `type` for those placeholders."""
    if optional_id:
        delimiter = delimiter.replace(optional_id, _OPTIONAL_ID_ATOM)
    atoms = [atom for atom in split_atoms(delimiter) if atom.strip()]
    patterns = []
    for index, atom in enumerate(atoms):
        if atom in (NAME, KEY) and atom in atoms[:index]:
            group_name = "name" if atom == NAME else "key"
            patterns.append(f"(?P={group_name})")  # a repeated placeholder must match the same text
        elif atom == NAME:
            # Without a delimiter after it, the name is as long as possible.
            quantifier = "{1,200}+" if index == len(atoms) - 1 else "{1,200}?"
            patterns.append(f"(?P<name>{_NAME_CHARACTER}{quantifier})")
        elif atom == KEY:
            patterns.append("(?P<key>.{1,200}?)")
        elif atom == _OPTIONAL_ID_ATOM:
            patterns.append(f"(?:{convert_to_pattern(optional_id)})?")
        else:
            patterns.append(_PLACEHOLDER_PATTERNS.get(atom) or re.escape(atom))
    return _WHITESPACE_PATTERN.join(patterns)


def convert_closing_forms(delimiters: Iterable[str]) -> str:
    """Return a pattern for the longest closing form of any of `delimiters`."""
    forms = {form for delimiter in delimiters for form in iter_closing_forms(delimiter)}
    longest_first = sorted(forms, key=lambda form: (-len(form), form))
    return "|".join(map(convert_to_pattern, longest_first)) or "(?!)"  # `(?!)` never matches
