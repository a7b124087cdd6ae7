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
      - record: breakwatch:read_share:30m
        expr: >
          sum by (job, breakwatch_workload) (rate(breakwatch_tokens_read_total[30m]))
          / (sum by (job, breakwatch_workload) (rate(breakwatch_tokens_input_total[30m])) > 50)
      - alert: PromptCacheReadShareFell
        expr: >
          breakwatch:read_share:30m{breakwatch_workload!="other"}
          < 0.5 * (avg_over_time(breakwatch:read_share:30m[1d] offset 1h) > 0.3)
        for: 15m
        annotations:
          summary: "{{ $labels.breakwatch_workload }} reads under half its usual share. Run: breakwatch compare 1d..1h 1h.."
      - record: breakwatch:request_usd:30m
        expr: >
          sum by (job, breakwatch_workload, breakwatch_workload_name) (rate(breakwatch_input_usd_total[30m]))
          / (sum by (job, breakwatch_workload, breakwatch_workload_name)
          (rate(breakwatch_turns_total{breakwatch_status!="failed"}[30m])) > 1 / 60)
      - alert: PromptCostRose
        expr: >
          breakwatch:request_usd:30m{breakwatch_workload!="other"}
          > 2 * avg_over_time(breakwatch:request_usd:30m[1d] offset 1h)
        for: 15m
        annotations:
          summary: >-
            {{ or $labels.breakwatch_workload_name $labels.breakwatch_workload }} costs over twice as much
            for a request as usual. Run: breakwatch compare 1d..1h 1h..
