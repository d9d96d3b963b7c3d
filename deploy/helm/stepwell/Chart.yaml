apiVersion: v2
name: stepwell
description: A parameter and optimizer server that survives kill -9
type: application
version: 0.2.0
appVersion: 0.2.0
# A pod learns its shard from the pod-index label.
kubeVersion: ">=1.28.0-0"
