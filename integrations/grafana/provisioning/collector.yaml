receivers:
  otlp:
    protocols:
      grpc: { endpoint: "0.0.0.0:4317" }
      http: { endpoint: "0.0.0.0:4318" }

exporters:
  otlphttp/metrics:
    endpoint: http://prometheus:9090/api/v1/otlp
    # One at a time, so that a stored run's samples arrive in order.
    sending_queue: { num_consumers: 1 }
  otlphttp/traces:
    endpoint: http://tempo:4318

service:
  pipelines:
    metrics: { receivers: [otlp], exporters: [otlphttp/metrics] }
    traces: { receivers: [otlp], exporters: [otlphttp/traces] }
