rule_files: [alerts.yaml]

storage:
  tsdb:
    # For runs that are sent afterwards, with `candle-meter export --to otlp`.
    out_of_order_time_window: 60d
