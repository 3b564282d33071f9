"""Runs the real agents from npm, with no environment but a base URL, a key and a model name."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

API_KEY = "made-up-key"
AGENTS_DIRECTORY = os.environ.get("SURECALL_AGENTS_DIRECTORY")  # set by with-agents.sh


class AgentRunner:
    """Runs agents against `base_url`, in a new home and project directory under `directory`."""

    def __init__(self, base_url, directory, timeout_seconds=300):
        interface_names = [name for _, name in socket.if_nameindex()]
        assert interface_names == ["lo"], "run the agents through tests/agents/with-agents.sh"
        self.project_directory = Path(directory, "project")
        self._home_directory = Path(directory, "home")
        self._base_url = str(base_url).rstrip("/")
        self._timeout_seconds = timeout_seconds
        self.project_directory.mkdir()
        self._home_directory.mkdir()

    def run_codex(self, model, prompt, *options):
        config_directory = self._home_directory / ".codex"
        config_directory.mkdir(exist_ok=True)
        (config_directory / "config.toml").write_text(
            f'model = "{model}"\nmodel_provider = "surecall"\n\n[model_providers.surecall]\n'
            f'name = "surecall"\nbase_url = "{self._base_url}/v1"\nenv_key = "SURECALL_API_KEY"\n'
        )
        arguments = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", *options]
        return self._run_command([_get_executable("codex"), *arguments, prompt], SURECALL_API_KEY=API_KEY)

    def run_claude_code(self, prompt):
        arguments = ["--print", prompt, "--allowedTools", "Bash(cat *)", "Read", "Write", "Edit"]
        return self._run_command(
            [_get_executable("claude"), *arguments],
            ANTHROPIC_BASE_URL=self._base_url,
            ANTHROPIC_API_KEY=API_KEY,
            ANTHROPIC_MODEL="local",
        )

    def run_ai_sdk(self, provider, mode):
        script = shutil.copy(Path(__file__).with_name("ai_sdk_task.mjs"), AGENTS_DIRECTORY)
        command = ["node", script, provider, mode]
        process = self._run_command(command, BASE_URL=f"{self._base_url}/v1", API_KEY=API_KEY)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout.splitlines()[-1])  # the SDK may log warnings first

    def _run_command(self, command, **environment):
        search_path = f"{Path(shutil.which('node')).parent}:{os.defpath}"
        return subprocess.run(
            command,
            env={"HOME": str(self._home_directory), "PATH": search_path, **environment},
            cwd=self.project_directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=self._timeout_seconds,
        )


def _get_executable(name):
    return Path(AGENTS_DIRECTORY, "node_modules", ".bin", name)
