"""The results of a run, and their JSONL file. The field names of `Result` and `Setup` are stored keys.

The file has a header row with the format version and the setup, then "spare" and "result" rows, and
a final "finished" row once the run is complete.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..errors import InvalidRequest
from .model_client import Reply
from .scoring import Cause
from .types import PhraseGroup

FORMAT_VERSION = 2  # adds extraction cases and confidences; their fields have defaults, so version 1 loads
_VERSION_KEY = "surecall_results"


@dataclass(frozen=True)
class Result:
    """The reply and verdict for one case, with the fields of the case that a report shows."""

    id: str
    asked: str
    """The digest of the request's messages, tools and schema."""
    tags: tuple[str, ...]
    messages: list[dict[str, Any]]
    tools: tuple[str, ...]
    wants_call: bool
    expected: list[dict[str, Any]]
    says: tuple[PhraseGroup, ...]
    reply: Reply
    cause: Cause | None
    detail: str
    problems: tuple[str, ...]
    """A validation error for each call or object that violates its schema, and for each unknown tool."""
    expected_object: dict[str, Any] | None = None
    """Set only for an extraction case."""

    @property
    def expects_text(self) -> bool:
        """Whether the correct reply is an answer or a question, instead of calls or an object."""
        return not self.wants_call and self.expected_object is None

    @property
    def right(self) -> bool:
        return self.cause is None


@dataclass(frozen=True)
class Setup:
    """The model, engine and settings of a run."""

    model: str
    where: str
    """A description of the engine, or the server's URL."""
    settings: dict[str, Any]
    fingerprint: str
    """A digest of the fields above and of every other known input that can change a reply."""
    verifiable: bool
    """Whether the fingerprint covers the weights. It cannot for a URL or an engine object."""


@dataclass(frozen=True)
class Run:
    """The results of evaluating one setup on a list of cases."""

    setup: Setup
    results: tuple[Result, ...]
    finished: bool = True
    path: Path | None = None
    spare: tuple[Result, ...] = ()
    """Stored results of the same setup for cases outside this run, kept for later reuse."""

    @property
    def accuracy(self) -> float:
        return sum(result.right for result in self.results) / max(len(self.results), 1)

    @property
    def misses(self) -> list[Result]:
        """The incorrect results."""
        return [result for result in self.results if not result.right]


def compute_digest(*parts: Any) -> str:
    # Keys are not sorted, because their order affects the prompt.
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:24]


def is_results_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'{{"{_VERSION_KEY}":'.encode() in file.read(40)


def load_run(path: str | Path) -> Run:
    """Read a results file, whether or not its run finished."""
    path = Path(path)
    if not is_results_file(path):
        raise InvalidRequest(f"{path} is not a results file of `surecall eval`.")
    # A killed run can leave a partial last line, so an unterminated line is dropped unless it is
    # the "finished" row, whose newline an editor may have stripped.
    *lines, unterminated_line = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    if unterminated_line.endswith("true}"):
        lines.append(unterminated_line)
    parse_result = TypeAdapter(Result).validate_python
    try:
        header, *rows = [json.loads(line) for line in lines if line.strip()]
        if header[_VERSION_KEY] > FORMAT_VERSION:
            raise InvalidRequest(f"{path} was written by a later release. Upgrade surecall to read it.")
        return Run(
            TypeAdapter(Setup).validate_python(header["setup"]),
            results=tuple(parse_result(row["result"]) for row in rows if "result" in row),
            finished=any(row.get("finished") for row in rows),
            path=path,
            spare=tuple(parse_result(row["spare"]) for row in rows if "spare" in row),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidRequest(f"{path} is corrupt. Delete it, or specify another file. ({error})") from None


def save_run(run: Run, path: Path) -> None:
    """Replace `path` atomically."""
    rows: Iterable[dict[str, Any]] = itertools.chain(
        [{_VERSION_KEY: FORMAT_VERSION, "setup": asdict(run.setup)}],
        ({"spare": asdict(result)} for result in run.spare),
        ({"result": asdict(result)} for result in run.results),
        [{"finished": True}] if run.finished else [],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.partial")
    _write_rows(temporary_path, "w", rows)
    temporary_path.replace(path)


def append_result(result: Result, path: Path) -> None:
    _write_rows(path, "a", [{"result": asdict(result)}])


def move_to_backup(path: Path) -> Path:
    """Rename run.jsonl to run.1.jsonl, or to the first unused number, and return the new path."""
    candidates = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    return path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def _write_rows(path: Path, mode: str, rows: Iterable[dict[str, Any]]) -> None:
    # "backslashreplace" writes a lone surrogate as its JSON escape sequence.
    with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
