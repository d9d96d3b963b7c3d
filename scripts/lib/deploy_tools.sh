# shellcheck shell=bash
# What tests/deploy needs. Source it after common.sh.

readonly DEPLOY_TOOLS=.cache/deploy-tools

install_deploy_tools() {
  install_packages buildah debootstrap dpkg-dev file git openssl

  # Debian has no Helm or API server, and its Compose is too old.
  local program missing=false
  for program in helm kube-apiserver kubectl etcd docker-compose; do
    [[ -x $DEPLOY_TOOLS/bin/$program ]] || missing=true
  done
  $missing || return 0
  if ! command -v micromamba >/dev/null; then
    say "Without micromamba, to install from conda-forge, the Helm and Compose tests will fail."
    return
  fi
  say "Making $DEPLOY_TOOLS"
  rm -rf "$DEPLOY_TOOLS"
  micromamba create --quiet --yes --prefix "$PWD/$DEPLOY_TOOLS" --override-channels \
    --channel conda-forge kubernetes-helm kubernetes-server kubernetes-client etcd docker-compose
}
