#!/usr/bin/env bash
# Installs etprof outside the checkout, and runs the README's example there.
# Usage: install.sh WAY... A way is wheel, git or conda. The last two install what is committed.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
uv=$repo/.tools/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
awk '/^```/ {inside = ($0 == "```python"); next} inside' "$repo/README.md" > quick_start.py

install_with_uv() {
    "$uv" venv --quiet --python "${PYTHON:-python3}" environment
    "$uv" pip install --quiet --python environment "$1"
}

install_wheel() {
    "$uv" build --quiet --wheel --out-dir dist "$repo"
    install_with_uv "$(echo dist/*.whl)[tutorials]"
}

install_git() {
    install_with_uv "etprof[tutorials]@git+file://$repo"
}

install_conda() {
    git clone --quiet "$repo" clone
    (cd clone && micromamba create --quiet --yes --prefix "$work/environment" --file environment.yml > /dev/null)
}

for way in "$@"; do
    "install_$way"
    TQDM_DISABLE=1 environment/bin/python quick_start.py > /dev/null
    test -s report.html
    rm -rf environment report.html
    echo "$way: the quick start wrote its report"
done
