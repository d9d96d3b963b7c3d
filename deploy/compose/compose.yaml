# A secured server, two workers that train on Fashion-MNIST, Prometheus and Grafana:
#
#   docker compose --file deploy/compose/compose.yaml up --build
#
# The dashboard is then at http://localhost:3000. `--profile standby` adds etcd and a standby.
# docs/deployment.md has the rest.
name: stepwell

x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server-image: &server-image
  <<: *hardened
  build: {context: ../.., target: server}

x-server: &server
  <<: *server-image
  restart: unless-stopped
  stop_grace_period: 5m # Stopping snapshots every model.
  depends_on:
    secrets: {condition: service_completed_successfully}
    etcd: {condition: service_started, required: false}

x-client-environment: &client-environment
  STEPWELL_ADDRESS: server:7450
  STEPWELL_CA: /secrets/worker/ca.crt
  STEPWELL_TOKEN_FILE: /secrets/worker/token

x-worker: &worker
  <<: *hardened
  build: {context: ../.., target: worker}
  init: true # As process 1, the example would ignore SIGTERM.
  restart: on-failure
  depends_on:
    server: {condition: service_healthy}
  volumes: ["worker-secrets:/secrets/worker:ro"]

services:
  # Does nothing once the volumes hold secrets.
  secrets:
    <<: *server-image
    # Prometheus runs as another user, and reads its token as a member of the group.
    entrypoint: [sh, -c]
    command:
      - >-
        stepwell-secrets /secrets server standby && chmod g+r /secrets/metrics/*
        && umask 077 && touch /secrets/server/copies.toml
    network_mode: none
    healthcheck: {disable: true}
    volumes:
      - server-secrets:/secrets/server
      - worker-secrets:/secrets/worker
      - admin-secrets:/secrets/admin
      - metrics-secrets:/secrets/metrics

  server:
    <<: *server
    command:
      - --config=/secrets/server/copies.toml # Empty until the profile "standby" has run.
      - --tls-cert=/secrets/server/tls.crt
      - --tls-key=/secrets/server/tls.key
      - --tokens=/secrets/server/tokens
    ports: ["127.0.0.1:7450:7450", "127.0.0.1:7451:7451"]
    volumes: ["data:/var/lib/stepwell", "server-secrets:/secrets/server:ro"]

  standby:
    <<: *server
    profiles: [standby]
    init: true # As process 1, the shell would ignore SIGTERM while it waits.
    entrypoint:
      - sh
      - -c
      - bash /mnt/await-primary /var/lib/stepwell server:7451 && exec stepwell-server "$$@"
      - standby
    command:
      - --config=/secrets/server/copies.toml
      - --advertise=standby:7450
      - --tls-cert=/secrets/server/tls.crt
      - --tls-key=/secrets/server/tls.key
      - --tokens=/secrets/server/tokens
    volumes:
      - standby-data:/var/lib/stepwell
      - server-secrets:/secrets/server:ro
      - ../helm/stepwell/files:/mnt:ro

  standby-setup:
    <<: *server-image
    profiles: [standby]
    entrypoint: [bash, /mnt/setup]
    network_mode: none
    healthcheck: {disable: true}
    depends_on:
      secrets: {condition: service_completed_successfully}
    volumes: ["etcd:/var/lib/stepwell", "server-secrets:/secrets/server", "./standby:/mnt:ro"]

  # The arbiter. It takes only TLS, from callers with its certificate.
  etcd:
    <<: *hardened
    profiles: [standby]
    image: quay.io/coreos/etcd:v3.5.21
    user: "10001:10001"
    restart: unless-stopped
    command:
      - etcd
      - --data-dir=/etcd/data
      - --listen-client-urls=https://0.0.0.0:2379
      - --advertise-client-urls=https://etcd:2379
      - --cert-file=/etcd/secrets/server/tls.crt
      - --key-file=/etcd/secrets/server/tls.key
      - --trusted-ca-file=/etcd/secrets/server/ca.crt
      - --client-cert-auth
    depends_on:
      standby-setup: {condition: service_completed_successfully}
    volumes: ["etcd:/etcd"]

  worker-0:
    <<: *worker
    environment: {<<: *client-environment, RANK: "0", WORLD_SIZE: "2"}

  worker-1:
    <<: *worker
    environment: {<<: *client-environment, RANK: "1", WORLD_SIZE: "2"}

  # docker compose run --rm cli status
  cli:
    <<: *server-image
    profiles: [cli]
    entrypoint: [stepwell]
    healthcheck: {disable: true}
    environment:
      <<: *client-environment
      STEPWELL_CA: /secrets/admin/ca.crt
      STEPWELL_TOKEN_FILE: /secrets/admin/token
      # For `export -` and `import -`. Here it is the image's anonymous volume, which --rm removes.
      TMPDIR: /var/lib/stepwell
    volumes: ["admin-secrets:/secrets/admin:ro"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    group_add: ["10001"]
    depends_on:
      secrets: {condition: service_completed_successfully}
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - metrics-secrets:/etc/prometheus/secrets:ro
      - prometheus:/prometheus
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro

  # It has no accounts: whoever reaches it may look, and nobody may change anything.
  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/stepwell.json
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/stepwell.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/stepwell.yml:ro
      - ../grafana/stepwell.json:/etc/grafana/dashboards/stepwell.json:ro

volumes:
  data:
  standby-data:
  etcd:
  server-secrets:
  worker-secrets:
  admin-secrets:
  metrics-secrets:
  prometheus:
