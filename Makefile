PYTHON ?= python3
BIN := .venv/bin
# On a machine whose pip finds torch's CPU wheel for this release, that spares a 3 GB download.
TORCH ?= torch==2.13.0
PEER ?= .cache/llama.cpp
# Interpreters that have torch, and the tests that reach every dependency. See docs/versions.md.
LOWEST_PYTHON ?= $(BIN)/python
NEWEST_PYTHON ?= $(BIN)/python
VERSION_TESTS ?= tests/protocols/test_chat.py tests/protocols/test_completions.py tests/schema/test_validation.py \
	tests/server/test_auth.py tests/server/test_observability.py tests/engines/local/test_cache_scope.py \
	tests/engines/local/test_model_loader.py tests/toolbox/external tests/toolbox/test_functions.py \
	tests/toolbox/test_tool_selection.py tests/toolbox/test_result_cache.py tests/batch/test_compatibility.py \
	tests/commands/test_call_and_check.py tests/commands/test_cli_interface.py tests/test_caching.py

.PHONY: demo test lint test-vllm test-agents test-browser test-versions bench

demo: .venv/installed
	SURECALL_MODEL=$${SURECALL_MODEL:-ibm-granite/granite-4.0-350m} $(BIN)/python examples/two_rounds.py

test: .venv/installed-for-tests
	$(BIN)/pytest -q

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict adapters

test-vllm:
	sh tests/engines/vllm/with-vllm.sh -m pytest -q tests/engines/test_contract.py tests/engines/vllm/test_in_process.py tests/grammar tests/schema tests/formats

test-browser: .venv/installed-for-tests
	@command -v chromium || command -v chromium-browser || { echo "Install chromium first."; exit 1; }
	$(BIN)/pip install -q -e '.[browser]'
	$(BIN)/pytest -q tests/server/test_playground.py

test-versions: .venv/installed-for-tests
	sh tests/with-versions.sh lowest $(LOWEST_PYTHON) -m pytest -q $(VERSION_TESTS)
	sh tests/with-versions.sh newest $(NEWEST_PYTHON) -m pytest -q $(VERSION_TESTS)

test-agents: .venv/installed-for-tests
	sh tests/agents/with-agents.sh $(BIN)/pytest -q tests/agents

# docs/speed.md says what $(PEER) must hold.
bench: .venv/installed-for-tests
	sh tests/engines/vllm/with-vllm.sh -c ''
	$(BIN)/python -m benchmarks.speed --peer $(PEER) --chart docs/speed.svg

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(BIN)/pip install -q -e '.[dev,clients]'
	touch $@
