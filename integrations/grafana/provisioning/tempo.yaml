server:
  http_listen_port: 3200

distributor:
  receivers:
    otlp:
      protocols:
        http: { endpoint: "0.0.0.0:4318" }

storage:
  trace:
    backend: local
    wal:
      path: /var/tempo/wal
      # Spans that are older than this when they come cannot be searched for at their own time.
      ingestion_time_range_slack: 1440h
    local: { path: /var/tempo/blocks }

# As long as Prometheus keeps its metrics. A stored run would otherwise be too old to keep.
compactor:
  compaction: { block_retention: 2160h }

usage_report:
  reporting_enabled: false
