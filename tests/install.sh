#!/usr/bin/env bash
# Installs the committed tree in three ways, each outside the checkout, and runs the README's example in each.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
uv=$repo/.tools/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$repo" clone
awk '/^```/ {inside = ($0 == "```python"); next} inside' clone/README.md > quick_start.py

check() {
    mkdir "run-$1"
    (cd "run-$1" && TQDM_DISABLE=1 "../$1/bin/python" ../quick_start.py > /dev/null && test -s report.html)
    rm -rf "$1"
    echo "$1: the quick start wrote its report"
}

"$uv" build --quiet --wheel --out-dir dist clone
wheel=$(echo dist/*.whl)
for way in "wheel $wheel[tutorials]" "git etprof[tutorials]@git+file://$work/clone"; do
    "$uv" venv --quiet --python "${PYTHON:-python3}" "${way%% *}"
    "$uv" pip install --quiet --python "${way%% *}" "${way#* }"
    check "${way%% *}"
done

(cd clone && micromamba create --quiet --yes --prefix "$work/conda" --file environment.yml > /dev/null)
check conda
