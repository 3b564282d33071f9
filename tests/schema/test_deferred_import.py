import subprocess
import sys

PROGRAM = """
import sys
import surecall.schema.validation
print("rfc3987_syntax" in sys.modules)
from jsonschema import FormatChecker
print(FormatChecker().conforms("http://example.com/é", "iri"), FormatChecker().conforms("a b", "iri"))
"""


def test_the_iri_checker_is_imported_on_first_use_and_still_works_for_the_application():
    output = subprocess.check_output([sys.executable, "-X", "utf8", "-c", PROGRAM], text=True)
    assert output.split() == ["False", "True", "False"]
