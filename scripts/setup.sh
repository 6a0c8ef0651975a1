# Sourced by the other scripts: creates .venv, installs megamoe into it, and puts it on PATH.
# A later run recompiles only what an edit affects. Where there are GPUs, it builds for those alone.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

create_venv() {
  local base=${PYTHON:-python3} torch_site
  echo "Creating $venv ..."
  # A PyTorch that is already there suits this machine's driver, and saves a large download.
  if torch_site=$("$base" -c 'import pathlib, torch
assert torch.__version__ >= "2.11"
print(pathlib.Path(torch.__file__).parents[1])' 2>/dev/null); then
    # Debian's Python may lack ensurepip; the borrowed packages then supply pip.
    "$base" -m venv "$venv" &>/dev/null || "$base" -m venv --without-pip "$venv"
    echo "$torch_site" >"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
  else
    "$base" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet torch==2.13.0
  fi
  touch "$venv/created"
}

fingerprint() (
  cd "$root"
  find cmake csrc CMakeLists.txt setup.py pyproject.toml -type f -print0 | sort -z | xargs -0 sha256sum
  echo "${MEGAMOE_CUDA-} ${MEGAMOE_ARCHITECTURES-} ${MEGAMOE_NVSHMEM_HOME-} ${CUDA_HOME-} $(command -v nvcc || true)" python/megamoe/_native*.so
)

install_megamoe() {
  echo "Building megamoe, which takes a few minutes with nvcc; the log is $venv/build.log ..."
  python -m pip install --quiet 'setuptools>=77' 'pybind11>=2.12' 'cmake>=3.26' ninja
  if ! python -m pip install --verbose --no-build-isolation --editable "$root[test]" >"$venv/build.log" 2>&1; then
    tail -n 60 "$venv/build.log"
    exit 1
  fi
  fingerprint >"$venv/built"
  megamoe --version
}

# Puts an engine on PYTHONPATH, with only the packages that scripts/NAME-requirements.txt lists, and hides any GPU.
use_engine_on_the_cpu() {
  local site=$venv/$1 requirements=$root/scripts/$1-requirements.txt
  if ! cmp --silent "$requirements" "$site/requirements.txt"; then
    rm -rf "$site"
    python -m pip install --quiet --no-deps --no-compile --target "$site" --requirement "$requirements"
    cp "$requirements" "$site/requirements.txt"
  fi
  export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} CUDA_VISIBLE_DEVICES=
}

architectures_here() {
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } |
    sed -nE 's/^(9|10|12)\.[0-9]+$/\10/p' | sort -nu | paste -sd,
}

export MEGAMOE_ARCHITECTURES=${MEGAMOE_ARCHITECTURES-$(architectures_here)}
[[ -e $venv/created ]] || create_venv >&2
export PATH=$venv/bin:$PATH
[[ -e $venv/built && $(fingerprint) == "$(<"$venv/built")" ]] || install_megamoe >&2
