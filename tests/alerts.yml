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
