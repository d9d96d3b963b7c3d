# shellcheck shell=bash
# What the scripts share. Source it from the repository's root.

say() { printf '%s\n' "$*" >&2; }

die() {
  say "${0##*/}: $*"
  exit 1
}

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "scripts/${0##*/}"; }

has_apt() { command -v apt-get >/dev/null && command -v dpkg-query >/dev/null; }

# Prints the installed packages whose names match a glob.
installed_packages() {
  { dpkg-query --show --showformat='${db:Status-Status} ${Package}\n' "$1" 2>/dev/null || true; } |
    sed -n 's/^installed //p'
}

is_installed() { [[ -n $(installed_packages "$1") ]]; }

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

apt_get() {
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@"
}

# Installs those of the Debian packages that are missing. On other systems it can only name them.
install_packages() {
  if ! has_apt; then
    say "This is not Debian or Ubuntu. If the next step fails, install your system's versions of:"
    say "  $*"
    return
  fi
  local package missing=()
  for package in "$@"; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)) && ! command -v sudo >/dev/null; then
    die "there is no sudo; as root, run: apt-get install ${missing[*]}"
  fi
  say "Installing ${missing[*]}"
  # One unreachable third-party source fails the update, though the install may not need it.
  apt_get update || say "Could not refresh every package list; trying with those at hand."
  apt_get install --yes --no-install-recommends "${missing[@]}" >&2 ||
    die "could not install; as root, run: apt-get install ${missing[*]}"
}

# install_without_service PACKAGE SERVICE is for a server that the tests start by themselves. Debian
# starts a service that it installs, so this turns it off, unless the user had the package already.
install_without_service() {
  is_installed "$1" && return
  install_packages "$1"
  if is_installed "$1" && [[ -d /run/systemd/system ]]; then
    as_root systemctl disable --now --quiet "$2"
  fi
}

# install_conda_tools FOLDER "PROGRAM..." PACKAGE... makes FOLDER of conda-forge's packages, unless
# it has all of the programs.
install_conda_tools() {
  local folder=$1 programs=$2 program complete=true
  shift 2
  for program in $programs; do
    [[ -x $folder/bin/$program ]] || complete=false
  done
  $complete && return
  if ! command -v micromamba >/dev/null; then
    say "Without micromamba, to install from conda-forge, the tests that run these will fail: $programs"
    return
  fi
  say "Making $folder"
  rm -rf "$folder"
  micromamba create --quiet --yes --prefix "$PWD/$folder" --override-channels \
    --channel conda-forge "$@"
}

# Prints how many bytes are free to use, within a container's limit if there is one.
available_memory() {
  local kibibytes bytes file limit
  kibibytes=$(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo)
  bytes=$((kibibytes * 1024))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit=$(cat "$file" 2>/dev/null) || continue
    if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  echo "$bytes"
}

# Prints how many compilers to run at once: one for each core, if each can have 1.5 GiB.
# CMAKE_BUILD_PARALLEL_LEVEL overrides it.
job_count() {
  local cores fit
  cores=$(nproc)
  fit=$(($(available_memory) / (1536 << 20)))
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((fit < 1 ? 1 : fit < cores ? fit : cores))}"
}

# Prints how many tests to run at once. They spend about half of their time waiting for servers.
test_job_count() {
  local jobs
  jobs=$((2 * $(job_count)))
  echo $((jobs < 16 ? jobs : 16))
}

# build_preset PRESET [TARGET...] configures a CMake preset, and builds all of it or those targets.
build_preset() {
  local preset=$1
  shift
  cmake --preset "$preset" --log-level=WARNING >/dev/null &&
    cmake --build --preset "$preset" --parallel "$(job_count)" --target "${@:-all}"
}
