# A collector, stores for metrics and traces, and Grafana with the dashboard on http://localhost:3000.
# Nothing here asks for a password, so the ports are open to this machine alone.
name: candle-meter

services:
  collector:
    image: otel/opentelemetry-collector:0.131.0
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes: ["./provisioning/collector.yaml:/etc/otelcol/config.yaml:ro"]
    depends_on: [prometheus, tempo]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.enable-otlp-receiver
    volumes:
      - ./provisioning/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus

  tempo:
    image: grafana/tempo:2.8.2
    command: [-config.file=/etc/tempo.yaml]
    volumes: ["./provisioning/tempo.yaml:/etc/tempo.yaml:ro", "traces:/var/tempo"]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      # Lets the anonymous viewer open Explore, which shows the traces. Nothing can be saved.
      GF_USERS_VIEWERS_CAN_EDIT: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/candle-meter.json
    volumes:
      - ./provisioning/datasources.yaml:/etc/grafana/provisioning/datasources/candle-meter.yaml:ro
      - ./provisioning/dashboards.yaml:/etc/grafana/provisioning/dashboards/candle-meter.yaml:ro
      - ./dashboard.json:/etc/dashboards/candle-meter.json:ro
    depends_on: [prometheus, tempo]

volumes:
  metrics:
  traces:
