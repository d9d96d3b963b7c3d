# shellcheck shell=bash
# The project's Python environments. Source it after common.sh.

readonly EXTRAS=.cache/extras

# Runs a command unless it has succeeded, for this environment and this pyproject.toml, before.
once_per_pyproject() {
  local stamp=$1/.installed wanted
  shift
  wanted="$PWD $(sha256sum <pyproject.toml)"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  "$@"
  echo "$wanted" >"$stamp"
}

pip_install() {
  PIP_ROOT_USER_ACTION=ignore "$1/bin/python" -m pip install --quiet --disable-pip-version-check "${@:2}"
}

install_venv() {
  if ! .venv/bin/python -m pip --version &>/dev/null; then
    say "Making .venv, with PyTorch"
    rm -rf .venv
    # conda-forge's PyTorch for CPUs is a tenth the size of pip's, which brings CUDA with it.
    if ! { command -v micromamba >/dev/null &&
      micromamba create --quiet --yes --prefix "$PWD/.venv" --override-channels \
        --channel conda-forge python=3.12 pytorch-cpu numpy pip; }; then
      install_packages python3 python3-venv
      python3 -m venv --clear .venv
      say "Installing PyTorch with pip, which takes minutes, and about 6 GB where it brings CUDA"
    fi
  fi
  pip_install .venv 'pip>=25.1' # For --group.
  pip_install .venv --editable '.[torch]' --group test --group lint
  # Where stepwell.serve() finds the server, and an activated shell finds both.
  ln -sf ../../build/bin/stepwell-server ../../build/bin/stepwell .venv/bin/
}

# It sees .venv's packages, and keeps to itself any other versions that these large ones insist on.
install_extras() {
  say "Making $EXTRAS"
  local site='import site; print(site.getsitepackages()[0])'
  .venv/bin/python -m venv --without-pip "$EXTRAS"
  echo "import site; site.addsitedir('$(.venv/bin/python -c "$site")')" \
    >"$("$EXTRAS/bin/python" -c "$site")/venv.pth"
  pip_install "$EXTRAS" --group extras
  pip_install "$EXTRAS" --no-deps --group extras-no-deps
  ln -sf ../../../build/bin/stepwell-server "$EXTRAS/bin/"
}

make_venv() { once_per_pyproject .venv install_venv; }

make_extras() {
  make_venv
  once_per_pyproject "$EXTRAS" install_extras
}
