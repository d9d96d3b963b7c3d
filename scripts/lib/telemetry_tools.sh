# shellcheck shell=bash
# What tests/telemetry needs. Source it after common.sh.

# Installs Prometheus, promtool, Chromium and ChromeDriver.
install_telemetry_tools() {
  local had_prometheus=false
  if is_installed prometheus; then had_prometheus=true; fi
  install_packages prometheus chromium chromium-driver fonts-dejavu-core

  # Debian starts a service that it installs, and the tests run a Prometheus of their own.
  if ! $had_prometheus && is_installed prometheus && [[ -d /run/systemd/system ]]; then
    local command=(systemctl disable --now --quiet prometheus)
    if ((EUID == 0)); then "${command[@]}"; else sudo "${command[@]}"; fi
  fi
}
