groups:
  - name: breakwatch
    rules:
      - alert: PromptCacheBroken
        expr: >
          sum by (job, breakwatch_model) (rate(breakwatch_tokens_lost_total{breakwatch_avoidable="true"}[15m]))
          / sum by (job, breakwatch_model) (rate(breakwatch_tokens_reusable_total[15m]))
          > 0.1
        for: 10m
        annotations:
          summary: "{{ $labels.breakwatch_model }} loses over 10% of its reusable tokens. Run: breakwatch why --since 1h"
