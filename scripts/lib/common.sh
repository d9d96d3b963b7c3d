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

apt_get() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@")
  if ((EUID == 0)); then "${command[@]}"; else sudo "${command[@]}"; fi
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
