apiVersion: 1

providers:
  - name: candle-meter
    type: file
    options: { path: /etc/dashboards }
