#!/bin/sh
# Installs the agents from npm, then runs the command in a network namespace that has only loopback.
set -eu
agents_directory=.cache/agents
if ! cmp -s tests/agents/package.json $agents_directory/package.installed; then
    mkdir -p $agents_directory
    cp tests/agents/package.json $agents_directory
    npm install --prefix $agents_directory --no-package-lock --no-audit --no-fund
    cp tests/agents/package.json $agents_directory/package.installed
fi
export SURECALL_AGENTS_DIRECTORY="$PWD/$agents_directory" HF_HUB_OFFLINE=1
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
