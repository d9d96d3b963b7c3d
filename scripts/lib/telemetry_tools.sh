# shellcheck shell=bash
# What tests/telemetry needs. Source it after common.sh.

# Installs Prometheus, promtool, Chromium and ChromeDriver.
install_telemetry_tools() {
  install_without_service prometheus prometheus
  install_packages chromium chromium-driver fonts-dejavu-core
}
