# For `promtool test rules`. Each rule has a series that must fire it, and one that must not.
rule_files: [../../../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="joulepace", instance="down"}', values: 1 0x30}
      - {series: 'up{job="joulepace", instance="restarted"}', values: 1x18 0 0 1x10}
      - {series: 'joulepace_service_intervals_total{service="slow", target="met"}', values: 0+2x30}
      - {series: 'joulepace_service_intervals_total{service="slow", target="missed"}', values: 0+1x30}
      - {series: 'joulepace_service_intervals_total{service="fine", target="met"}', values: 0+30x30}
      - {series: 'joulepace_service_intervals_total{service="fine", target="missed"}', values: 0+1x30}
      - {series: 'joulepace_service_intervals_total{service="idle", target="met"}', values: 0x30}
      - {series: 'joulepace_service_intervals_total{service="idle", target="missed"}', values: 0x30}
      - {series: 'joulepace_service_mode{service="deaf", mode="released"}', values: 1x30}
      - {series: 'joulepace_service_mode{service="fine", mode="released"}', values: 0x30}
      - {series: 'joulepace_service_mode{service="fine", mode="governing"}', values: 1x30}
      - {series: 'joulepace_node_online{node="lost"}', values: 0x30}
      - {series: 'joulepace_node_parked{node="lost"}', values: 0x30}
      - {series: 'joulepace_node_online{node="asleep"}', values: 0x30}
      - {series: 'joulepace_node_parked{node="asleep"}', values: 1x30}
      - {series: 'joulepace_node_throttled{node="hot"}', values: 1x15 0 1x14}
      - {series: 'joulepace_node_throttled{node="warm"}', values: 0x18 1 1 0x10}
      - {series: 'joulepace_energy_gap_seconds_total{node="blind"}', values: 0+60x30}
      - {series: 'joulepace_energy_gap_seconds_total{node="mended"}', values: 500x30}
      - {series: 'joulepace_problems{instance="full"}', values: 1x30}
      - {series: 'joulepace_problems{instance="fine"}', values: 0x30}
      - {series: 'joulepace_service_problems{service="stuck"}', values: 1x30}
      - {series: 'joulepace_service_problems{service="fine"}', values: 0x15 1 0x14}
      - {series: 'joulepace_budget_problems{budget="blind"}', values: 1x30}
      - {series: 'joulepace_budget_problems{budget="fine"}', values: 0x30}
    promql_expr_test:
      - expr: count without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="JoulepaceControllerDown", instance="down"}'}
          - {value: 1, labels: '{alertname="JoulepaceTargetMissed", service="slow"}'}
          - {value: 1, labels: '{alertname="JoulepaceServiceNotGoverned", service="deaf", mode="released"}'}
          - {value: 1, labels: '{alertname="JoulepaceNodeOffline", node="lost"}'}
          - {value: 1, labels: '{alertname="JoulepaceNodeThrottled", node="hot"}'}
          - {value: 1, labels: '{alertname="JoulepaceEnergyMissing", node="blind"}'}
          - {value: 1, labels: '{alertname="JoulepaceControllerProblem", instance="full"}'}
          - {value: 1, labels: '{alertname="JoulepaceServiceProblem", service="stuck"}'}
          - {value: 1, labels: '{alertname="JoulepaceBudgetProblem", budget="blind"}'}
