#!/usr/bin/env bash
# Installs the wheel, the sdist and the last commit in turn, and runs the benchmark from outside the checkout.
# They are built without the kernels unless PACKAGES_CUDA=ON says otherwise, since each build of those takes minutes.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
export MEGAMOE_CUDA=${PACKAGES_CUDA:-OFF}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python -m pip install --quiet build
git clone --quiet "$root" checkout
python -m build --outdir dist checkout >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf checkout

for source in dist/*.whl dist/*.tar.gz "git+file://$root"; do
  echo "== $source"
  rm -rf site
  python -m pip install --quiet --no-deps --no-cache-dir --target site "$source"
  PYTHONPATH=$scratch/site python -c "import megamoe._native as native; assert native.__file__.startswith('$scratch')"
  PYTHONPATH=$scratch/site site/bin/megamoe bench --num-correctness-tests 1
done
