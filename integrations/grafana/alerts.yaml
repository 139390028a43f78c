# Rules in Prometheus's format, which Mimir, VictoriaMetrics and Grafana's alerting import too.
groups:
  - name: candle-meter
    rules:
      - alert: TrainingSilent
        expr: >-
          last_over_time(candle_meter_run_active[1h]) == 1
          unless last_over_time(candle_meter_run_silent_after_seconds[1h]) > time()
          unless last_over_time(candle_meter_run_active[2m])
        labels: { severity: critical }
        annotations:
          summary: >-
            Rank {{ $labels.candle_meter_rank }} of {{ $labels.candle_meter_run }} has stopped
            reporting without having ended. It was killed, or cannot reach the collector.

      - alert: TrainingFailed
        expr: last_over_time(candle_meter_run_failed[10m]) == 1
        labels: { severity: critical }
        annotations:
          summary: >-
            Rank {{ $labels.candle_meter_rank }} of {{ $labels.candle_meter_run }} panicked, or ended
            without a call of finish.

      - alert: TrainingStalled
        expr: >-
          candle_meter_run_active == 1 and count_over_time(candle_meter_run_active[10m]) > 2
          unless on (candle_meter_run, candle_meter_rank) (
            last_over_time(candle_meter_run_elapsed_seconds[10m]) < 600
            or rate(candle_meter_step_duration_seconds_count[10m]) > 0
          )
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: >-
            Rank {{ $labels.candle_meter_rank }} of {{ $labels.candle_meter_run }} is alive, but has
            finished no step for a quarter of an hour.

      - alert: LossNotFinite
        expr: >-
          sum by (candle_meter_run) (
            (last_over_time(candle_meter_loss_not_finite_total[5m]) - candle_meter_loss_not_finite_total offset 5m
              or last_over_time(candle_meter_loss_not_finite_total[5m]))
            and on (candle_meter_run, candle_meter_rank) max_over_time(candle_meter_run_active[5m]) == 1
          ) > 0
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.candle_meter_run }} had {{ $value }} losses that were NaN or infinite in the
            last five minutes.

      - alert: StepsSlowedDown
        expr: >-
          (
            sum by (candle_meter_run) (rate(candle_meter_step_duration_seconds_sum{candle_meter_step_kind="training"}[10m]))
            / sum by (candle_meter_run) (rate(candle_meter_step_duration_seconds_count{candle_meter_step_kind="training"}[10m]))
          ) / (
            sum by (candle_meter_run) (candle_meter_step_duration_seconds_sum{candle_meter_step_kind="training"} offset 10m)
            / sum by (candle_meter_run) (candle_meter_step_duration_seconds_count{candle_meter_step_kind="training"} offset 10m)
          ) > 1.25
          and on (candle_meter_run) candle_meter_run_active == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            The steps of {{ $labels.candle_meter_run }} take {{ $value | printf "%.2f" }} times as
            long as they did before the last ten minutes.

      - alert: GpuTooHot
        expr: >-
          max by (candle_meter_run, hw_id) (rate(candle_meter_gpu_throttled_seconds_total{candle_meter_cause="thermal"}[5m])) > 0.2
          and on (candle_meter_run) candle_meter_run_active == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            Heat holds down the clocks of {{ $labels.hw_id }} in {{ $labels.candle_meter_run }},
            {{ $value | humanizePercentage }} of the time.
