# shellcheck shell=bash
# What tests/deploy needs. Source it after common.sh.

install_deploy_tools() {
  install_packages buildah debootstrap dpkg-dev file git openssl
  # Debian has no Helm or API server, and its Compose is too old.
  install_conda_tools .cache/deploy-tools "helm kube-apiserver kubectl etcd etcdctl docker-compose" \
    kubernetes-helm kubernetes-server kubernetes-client etcd docker-compose
}
