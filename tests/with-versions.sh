#!/bin/sh
# Usage: with-versions.sh lowest|newest PYTHON ARGUMENTS...
# Runs PYTHON with ARGUMENTS on the lowest or the newest dependency versions that pyproject.toml admits.
# They go into a new venv. torch comes from PYTHON's own environment, because PyPI's Linux
# build takes several GB.
set -eu
cd "$(dirname "$0")/.."
case $1 in
    lowest) resolution=lowest-direct ;;
    newest) resolution=highest ;;
    *) echo "The first argument must be lowest or newest, not $1." >&2; exit 2 ;;
esac
venv=.cache/versions/$1
python=$venv/bin/python
uv="${UV:-.venv/bin/uv} --quiet --no-cache"
$uv venv --clear --python "$2" "$venv"
# Packages of PYTHON's environment come last on the path, so they supply only what the venv lacks.
print_site_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$2" -c "$print_site_packages" > "$("$python" -c "$print_site_packages")/torch.pth"
shift 2

$uv pip compile pyproject.toml --python "$python" --resolution $resolution --only-binary :all: \
    --no-annotate --no-header | grep -Ev '^(torch==|triton==|nvidia-|cuda-)' > "$venv/requirements.txt"
$uv pip install --python "$python" --no-deps -r "$venv/requirements.txt" .
$uv pip install --python "$python" -c "$venv/requirements.txt" pytest hypothesis tiktoken anthropic

"$python" -c 'import platform, torch; print("Python", platform.python_version(), "torch", torch.__version__)'
exec "$python" "$@"
