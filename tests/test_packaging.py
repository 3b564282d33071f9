"""A wheel holds every source file. An editable install would hide an omission."""

import tomllib
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]


def test_every_package_and_data_file_is_declared():
    config = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"][
        "setuptools"
    ]
    file_patterns = ["*.py", *config["package-data"]["*"]]
    found_packages = set()
    for root_package, directory_name in config["package-dir"].items():
        directory = REPOSITORY_ROOT / directory_name
        for path in directory.rglob("[!.]*.*"):
            if path.suffix != ".pyc":
                assert any(map(path.match, file_patterns)), path
                found_packages.add(".".join([root_package, *path.parent.relative_to(directory).parts]))
    assert found_packages == set(config["packages"])
