# Fixed once installed: a volume belongs to a cluster of one size. See docs/sharding.md.
shards: 1

# How many servers store each shard: its primary, and the standbys that can take over.
# docs/kubernetes.md says how to change this.
copies: 1
# With fewer than this in sync, a shard serves nothing.
minCopies: 1
# A node label that must differ between the copies of a shard. Use "" for no such rule.
spreadCopiesBy: kubernetes.io/hostname

backup:
  to: "" # s3://BUCKET/PREFIX, or a folder in /backups.
  every: 5m
  keep: 12
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID. A restore uses it too.
  credentialsSecret: ""
  # A claim that every server can mount, for /backups. A restore uses it too.
  claim: ""

# For an installation on new volumes. Take it out again once the servers are ready.
restore:
  from: "" # Like backup.to.
  backup: "" # The newest.

image:
  repository: stepwell
  tag: "" # The chart's appVersion. Quote one that looks like a number.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More flags for the server, without their dashes: {snapshot-every: 2m}.
flags:
  log-format: json

# The server takes its memory limit and its number of threads from these.
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {cpu: "2", memory: 4Gi}

# For each copy of each shard.
storage:
  size: 50Gi
  className: "" # The cluster's default.

secrets:
  # With false, make the four Secrets yourself. Tools that only render the chart need that.
  generate: true
  # More names for the certificate. They count only when it is generated.
  extraHosts: []

clusterDomain: cluster.local
# How long a server may take to recover its models, and to snapshot them when it stops.
startupSeconds: 1800
terminationGracePeriodSeconds: 300

# Jobs wait while any shard is down. With 0, no node drain can evict a pod that is ready. With
# several copies the limit applies to each shard, and the last copy in sync is never evicted.
disruptionBudget:
  maxUnavailable: 1

# It needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}

# A Job that trains on Fashion-MNIST, with the Dockerfile's worker stage.
example:
  enabled: false
  workers: 2
  image:
    repository: stepwell-worker
    tag: ""
    pullPolicy: IfNotPresent
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 256Mi}
