# Alert rules for Prometheus, which is taken to scrape the controller as the job "joulepace".
groups:
  - name: joulepace
    rules:
      - alert: JoulepaceControllerDown
        expr: up{job="joulepace"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The controller is down or stalled, so boards run their own governor.

      - alert: JoulepaceTargetMissed
        expr: >
          sum without (target) (rate(joulepace_service_intervals_total{target="missed"}[30m]))
          / sum without (target) (rate(joulepace_service_intervals_total[30m])) > 0.1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.service }} misses its latency target in over a tenth of its intervals."

      - alert: JoulepaceServiceNotGoverned
        expr: joulepace_service_mode{mode=~"handed-back|released|waiting"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.service }} is {{ $labels.mode }}; the status page says why."

      - alert: JoulepaceNodeOffline
        expr: joulepace_node_online == 0 unless joulepace_node_parked == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} is offline, and not because it was parked."

      - alert: JoulepaceNodeThrottled
        expr: avg_over_time(joulepace_node_throttled[10m]) > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} runs slower than it is asked to; check its cooling and supply."

      - alert: JoulepaceEnergyMissing
        expr: rate(joulepace_energy_gap_seconds_total[10m]) > 0.1
        for: 5m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.node }} lacks power readings, so its energy total is too low."

      - alert: JoulepaceControllerProblem
        expr: joulepace_problems > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The controller has a problem, such as a full disk; the status page says which.

      - alert: JoulepaceServiceProblem
        expr: joulepace_service_problems > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.service }} has a problem, such as a node that does not wake; the status page says which."

      - alert: JoulepaceBudgetProblem
        expr: joulepace_budget_problems > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The budget {{ $labels.budget }} is exceeded, or lacks a reading or its file; the status page says which."
