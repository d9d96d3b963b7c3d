# shellcheck shell=bash
# Debian's AArch64 libraries, unpacked and not installed. Source it after common.sh.

readonly ARM_SYSROOT=.cache/arm/sysroot

# An apt with lists of its own, so that the system gains no architecture.
arm_apt_get() {
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::Cache=$PWD" \
    -o "Dir::State::Lists=$PWD/lists" -o Dir::State::status=/dev/null "$@"
}

# make_arm_sysroot PACKAGE... unpacks just these, without what they depend on, unless it has before.
make_arm_sysroot() {
  [[ -f $ARM_SYSROOT/.packages && $(<"$ARM_SYSROOT/.packages") == "$*" ]] && return
  has_apt || die "the AArch64 libraries come from Debian's packages"
  local downloads=.cache/arm/downloads package
  rm -rf "$downloads" "$ARM_SYSROOT"
  mkdir -p "$downloads/lists/partial"
  (
    cd "$downloads" || exit
    arm_apt_get update || say "Could not refresh every package list; trying with those at hand."
    arm_apt_get download "$@"
  )
  for package in "$downloads"/*.deb; do dpkg --extract "$package" "$downloads/root"; done
  echo "$*" >"$downloads/root/.packages"
  mv "$downloads/root" "$ARM_SYSROOT"
  rm -rf "$downloads"
}
