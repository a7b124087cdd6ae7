rule_files: [../docs/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: breakwatch_tokens_reusable_total{job="agent", breakwatch_model="broken", breakwatch_avoidable="true"}
        values: 0+1000x40
      - series: breakwatch_tokens_lost_total{job="agent", breakwatch_model="broken", breakwatch_avoidable="true"}
        values: 0+200x40
      - series: breakwatch_tokens_reusable_total{job="agent", breakwatch_model="idle", breakwatch_avoidable="false"}
        values: 0+1000x40
      - series: breakwatch_tokens_lost_total{job="agent", breakwatch_model="idle", breakwatch_avoidable="false"}
        values: 0+900x40
    alert_rule_test:
      - alertname: PromptCacheBroken
        eval_time: 5m
      - alertname: PromptCacheBroken
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: agent, breakwatch_model: broken}
            exp_annotations:
              summary: "broken loses over 10% of its reusable tokens. Run: breakwatch why --since 1h"
  - interval: 1m
    input_series:
      - series: breakwatch_tokens_input_total{job="app", breakwatch_workload="fell", breakwatch_release="1"}
        values: 0+10000x180 1800000x90
      - series: breakwatch_tokens_read_total{job="app", breakwatch_workload="fell", breakwatch_release="1"}
        values: 0+8500x180 1530000x90
      - series: breakwatch_tokens_input_total{job="app", breakwatch_workload="fell", breakwatch_release="2"}
        values: _x180 0+10000x90
      - series: breakwatch_tokens_read_total{job="app", breakwatch_workload="fell", breakwatch_release="2"}
        values: _x180 0x90
      - series: breakwatch_tokens_input_total{job="app", breakwatch_workload="quieter"}
        values: 0+40000x180 7204000+4000x90
      - series: breakwatch_tokens_read_total{job="app", breakwatch_workload="quieter"}
        values: 0+30000x180 5403000+3000x90
      - series: breakwatch_tokens_input_total{job="app", breakwatch_workload="seldom-read"}
        values: 0+10000x270
      - series: breakwatch_tokens_read_total{job="app", breakwatch_workload="seldom-read"}
        values: 0+500x180 90000x90
    alert_rule_test:
      - alertname: PromptCacheReadShareFell
        eval_time: 170m
      - alertname: PromptCacheReadShareFell
        eval_time: 240m
        exp_alerts:
          - exp_labels: {job: app, breakwatch_workload: fell}
            exp_annotations:
              summary: "fell reads under half its usual share. Run: breakwatch compare 1d..1h 1h.."
  - interval: 1m
    input_series:
      - series: breakwatch_input_usd_total{job="app", breakwatch_workload="w1", breakwatch_workload_name="triage"}
        values: 0+1x180 187+7x90
      - series: breakwatch_turns_total{job="app", breakwatch_workload="w1", breakwatch_workload_name="triage", breakwatch_status="hit"}
        values: 0+100x271
      - series: breakwatch_input_usd_total{job="app", breakwatch_workload="untagged"}
        values: 0+1x180 183+3x90
      - series: breakwatch_turns_total{job="app", breakwatch_workload="untagged", breakwatch_status="hit"}
        values: 0+100x271
      - series: breakwatch_input_usd_total{job="app", breakwatch_workload="busier"}
        values: 0+1x180 187+7x90
      - series: breakwatch_turns_total{job="app", breakwatch_workload="busier", breakwatch_status="hit"}
        values: 0+100x180 18700+700x90
      - series: breakwatch_input_usd_total{job="app", breakwatch_workload="rare"}
        values: 0+1x180 187+7x90
      - series: breakwatch_turns_total{job="app", breakwatch_workload="rare", breakwatch_status="hit"}
        values: 0+0.5x271
      - series: breakwatch_input_usd_total{job="app", breakwatch_workload="other"}
        values: 0+1x180 187+7x90
      - series: breakwatch_turns_total{job="app", breakwatch_workload="other", breakwatch_status="hit"}
        values: 0+100x271
      - series: breakwatch_input_usd_total{job="app", breakwatch_workload="recovered"}
        values: 0+1x271
      - series: breakwatch_turns_total{job="app", breakwatch_workload="recovered", breakwatch_status="hit"}
        values: 0+100x271
      - series: breakwatch_turns_total{job="app", breakwatch_workload="recovered", breakwatch_status="failed"}
        values: 0+900x180 162000x90
    alert_rule_test:
      - alertname: PromptCostRose
        eval_time: 170m
      - alertname: PromptCostRose
        eval_time: 240m
        exp_alerts:
          - exp_labels: {job: app, breakwatch_workload: w1, breakwatch_workload_name: triage}
            exp_annotations:
              summary: "triage costs over twice as much for a request as usual. Run: breakwatch compare 1d..1h 1h.."
          - exp_labels: {job: app, breakwatch_workload: untagged}
            exp_annotations:
              summary: "untagged costs over twice as much for a request as usual. Run: breakwatch compare 1d..1h 1h.."
