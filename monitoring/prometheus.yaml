# prometheus --config.file monitoring/prometheus.yaml
rule_files:
  - alerts.yaml

scrape_configs:
  # A scrape sees one tenant. Copy this job for each other tenant, with its token and a name that starts the same.
  - job_name: tensorsession
    scrape_interval: 15s
    authorization:
      # A file that holds the token and nothing else. Leave this out for a server with no tokens.
      credentials_file: token
    static_configs:
      # The address of --metrics-listen. For a cluster, list every shard's.
      - targets: ["localhost:8471"]
