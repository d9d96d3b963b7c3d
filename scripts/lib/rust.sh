# shellcheck shell=bash
# The toolchain for client/burn and tests/burn. Source it after common.sh.

# Puts cargo, clippy and rustfmt on the PATH: the user's, or else conda-forge's in .cache/rust.
install_rust() {
  install_packages protobuf-compiler
  local home=$PWD/.cache/rust
  if [[ ! -x $home/bin/cargo ]]; then
    cargo clippy --version &>/dev/null && cargo fmt --version &>/dev/null && return
    command -v micromamba >/dev/null || die "install Rust, with clippy and rustfmt, or micromamba"
    micromamba create --quiet --yes --prefix "$home" --override-channels --channel conda-forge rust
  fi
  PATH=$home/bin:$PATH
}
