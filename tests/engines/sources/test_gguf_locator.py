"""Finding a GGUF model: shards, directories, the hub's cache, and Ollama's directory."""

import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from surecall import OpenAI, registry
from surecall.engines.model_config import load_model_config
from surecall.engines.options import Options
from surecall.engines.sources.gguf.locator import locate_gguf_files
from surecall.errors import EngineError, InvalidRequest, NotFound
from surecall.testing import ScriptedEngine
from tests.engines.sources.tiny_gguf import assert_matches_model, build_model, create_client, write_gguf
from tests.server.live_server import CHAT, run_test_server

REPOSITORY = "org/name-GGUF"
HUB_FILENAMES = [
    "README.md",
    "name-Q4_K_M.gguf",
    "name-Q4_K.gguf",
    "name-BF16.gguf",
    "name.f16.gguf",
    "mmproj-name-f16.gguf",
    "Q8_0/name-Q8_0-00001-of-00002.gguf",
    "Q8_0/name-Q8_0-00002-of-00002.gguf",
]


def test_any_shard_or_their_directory_names_a_split_model(tmp_path):
    write_gguf(tmp_path / "model.gguf", split_max_tensors=8)
    shard_paths = sorted(tmp_path.iterdir())
    assert len(shard_paths) == 3
    assert locate_gguf_files(str(shard_paths[1]), None) == shard_paths
    assert_matches_model(create_client(tmp_path, dtype="float32"), build_model())

    renamed_path = shard_paths[0].rename(tmp_path / "renamed.gguf")
    with pytest.raises(NotFound, match=r"shard .*00001-of-00003\.gguf does not exist"):
        create_client(shard_paths[1]).model_registry.get_model()
    with pytest.raises(EngineError, match="one of 3 shards"):
        create_client(renamed_path).model_registry.get_model()


@pytest.fixture
def hub_downloads(tmp_path, monkeypatch):
    """Mock the hub's two network calls over a real cache directory, and return the downloaded names."""
    repository_directory = tmp_path / "models--org--name-GGUF"
    commit_hash = "0" * 40
    downloads = []

    def download_file(repository, filename, revision):
        downloads.append(filename)
        path = repository_directory / "snapshots" / commit_hash / filename
        for file_path, text in ((path, ""), (repository_directory / "refs" / "main", commit_hash)):
            file_path.parent.mkdir(parents=True, exist_ok=True)
            file_path.write_text(text)
        return str(path)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository, revision: HUB_FILENAMES)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return downloads


@pytest.mark.parametrize(
    ("name", "expected_filenames"),
    [
        (REPOSITORY, ["name-Q4_K_M.gguf"]),
        (f"{REPOSITORY}:q4_k", ["name-Q4_K.gguf"]),
        (f"hf.co/{REPOSITORY}:F16", ["name.f16.gguf"]),
        (f"{REPOSITORY}:name-BF16.gguf", ["name-BF16.gguf"]),
        (f"{REPOSITORY}:Q8_0", HUB_FILENAMES[-2:]),
    ],
)
def test_a_hub_model_is_downloaded_once(hub_downloads, name, expected_filenames):
    paths = locate_gguf_files(name, None)
    assert [path.name for path in paths] == [Path(filename).name for filename in expected_filenames]
    assert locate_gguf_files(name, None) == paths
    assert hub_downloads == expected_filenames


def test_hub_errors_name_the_cause(hub_downloads, monkeypatch):
    with pytest.raises(NotFound, match=r"no GGUF file for Q2_K.*name-Q4_K_M\.gguf"):
        locate_gguf_files(f"{REPOSITORY}:Q2_K", None)

    def fail_to_connect(repository, revision):
        raise ConnectionError("No route to host")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", fail_to_connect)
    with pytest.raises(NotFound, match=r"not cached.*No route to host"):
        locate_gguf_files(REPOSITORY, None)


@pytest.fixture
def pull_model(tmp_path, monkeypatch):
    """Return a function that stores a model as `ollama pull` does."""
    models_directory = tmp_path / "ollama"
    (models_directory / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(models_directory))

    def write_manifest(manifest_name, **extra_blobs):
        layers = []
        for kind, data in ({"model": write_gguf(tmp_path / "model.gguf").read_bytes()} | extra_blobs).items():
            digest = hashlib.sha256(data).hexdigest()
            (models_directory / "blobs" / f"sha256-{digest}").write_bytes(data)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest_path = models_directory / "manifests" / manifest_name
        manifest_path.parent.mkdir(parents=True, exist_ok=True)
        manifest_path.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return manifest_path

    return write_manifest


@pytest.mark.parametrize(
    ("name", "manifest_name"),
    [
        ("ollama:tiny2.5:1b", "registry.ollama.ai/library/tiny2.5/1b"),
        ("ollama:me/Tiny", "registry.ollama.ai/me/tiny/latest"),
        ("ollama:hf.co/org/name-GGUF:Q4_K_M", "hf.co/org/name-GGUF/Q4_K_M"),
    ],
)
def test_an_ollama_model_runs_with_its_sampling_parameters(pull_model, name, manifest_name):
    pull_model(manifest_name, params=b'{"temperature": 0.7, "repeat_penalty": 1, "top_k": 20, "stop": ["a"]}')
    client = create_client(name, dtype="float32")
    assert_matches_model(client, build_model())
    sampling_params = client.model_registry.get_model(name).config.default_sampling_params
    assert (sampling_params.temperature, sampling_params.top_k) == (0.7, 20)


def test_ollama_errors_name_the_cause(pull_model, tmp_path):
    def assert_refused(name, message):
        with pytest.raises(NotFound, match=message):
            load_model_config(name, Options())

    manifest_path = pull_model("registry.ollama.ai/library/tiny/1b")
    pull_model("registry.ollama.ai/library/tuned/latest", adapter=b"")
    assert_refused("ollama:tiny", "Pulled models: tiny:1b, tuned:latest. Run `ollama pull tiny`")
    assert_refused("ollama:../tiny", "does not have the form")
    assert_refused("ollama:tuned", "applies a GGUF adapter")
    shutil.rmtree(tmp_path / "ollama" / "blobs")
    assert_refused("ollama:tiny:1b", "weights .* are missing")
    manifest_path.write_text("{")
    assert_refused("ollama:tiny:1b", "manifests.* is unreadable or invalid")


def test_a_request_never_makes_the_server_load_a_model(tmp_path, monkeypatch, pull_model):
    pull_model("registry.ollama.ai/library/tiny/1b")
    loaded_names = []

    def create_engine(model_name, options):
        loaded_names.append(model_name)
        return ScriptedEngine(lambda prompt: "Hello.")

    monkeypatch.setattr(registry, "_create_engine", create_engine)
    served_name = str(write_gguf(tmp_path / "served.gguf"))
    expected_statuses = {served_name: 200, "served.gguf": 200, "gpt-4o": 200}
    expected_statuses |= dict.fromkeys(
        [str(tmp_path / "model.gguf"), "ollama:tiny:1b", f"{REPOSITORY}:Q8_0"], 404
    )
    messages = [{"role": "user", "content": "Hi"}]
    with run_test_server(Options(model=served_name)) as http_client:
        statuses = {
            name: http_client.post(CHAT, json={"model": name, "messages": messages}).status_code
            for name in expected_statuses
        }
    assert statuses == expected_statuses
    assert loaded_names == [served_name]


def test_vllm_refuses_a_gguf_file(tmp_path):
    client = OpenAI(model=write_gguf(tmp_path / "model.gguf"), engine="vllm")
    with pytest.raises(InvalidRequest, match='needs engine="local"'):
        client.model_registry.get_model()
