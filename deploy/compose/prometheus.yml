global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: stepwell
    # The series that name a model need a token, which is taken only over HTTPS.
    scheme: https
    tls_config: {ca_file: secrets/ca.crt}
    authorization: {credentials_file: secrets/token}
    static_configs:
      # Without its profile the standby has never answered, so no alert misses it.
      - targets: ["server:7451", "standby:7451"]
