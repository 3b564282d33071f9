"""ECMAScript patterns, in the grammar and in the validator."""

import pytest

from tests.grammar.grammar_checker import STRING, GrammarChecker, make_object_schema


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        ("^a[^]$", "a\n", "a"),
        (r"^\u{1F600}\uD83D\uDE00$", "😀😀", "😀"),
        (r"^(?<year>\d{2})\k<year>$", "2020", "2021"),
        (r"^\cJ\p{Lu}$", "\nÉ", "\né"),
        ("^/users/{id}$", "/users/{id}", "/users/7"),
        ("^/u/{s}$", "/u/{s}", "/u/"),
        (r"^\d$", "7", "7\n"),
    ],
)
def test_patterns_use_ecmascript_syntax(pattern, valid, invalid):
    checker = GrammarChecker({"f": make_object_schema(STRING | {"pattern": pattern})}, must_call=True)
    assert checker.accepts_call({"v": valid})
    assert not checker.schemas["f"].find_issues({"v": valid})
    assert checker.schemas["f"].find_issues({"v": invalid})
