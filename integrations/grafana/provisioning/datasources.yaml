apiVersion: 1

datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    # How often candle-meter exports. Grafana derives the window of a rate from it.
    jsonData: { timeInterval: 5s }
  - name: Tempo
    uid: tempo
    type: tempo
    access: proxy
    url: http://tempo:3200
