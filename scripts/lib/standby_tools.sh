# shellcheck shell=bash
# What the tests of standbys and backups need, besides deploy_tools.sh's Kubernetes API server.
# Source it after common.sh.

install_etcd() { install_without_service etcd-server etcd; }

install_standby_tools() {
  install_etcd
  install_conda_tools .cache/s3-tools minio minio-server
}
