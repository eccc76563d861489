# Prometheus alert rules. Set the times to suit your slowest healthy step.
groups:
  - name: tensorsession
    rules:
      - alert: TensorsessionDown
        expr: up{job=~"tensorsession.*"} < 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the token of this scrape."

      - alert: TensorsessionProducerBlocked
        expr: tensorsession_blocked_seconds{role="producer"} > 300
        labels: {severity: warning}
        annotations:
          summary: "A producer has had no room in {{ $labels.kind }} {{ $labels.resource }} for {{ $value | humanizeDuration }}."
          description: "Its consumers have stopped, or hold items that they do not commit. The status page names them."

      - alert: TensorsessionConsumerStarved
        expr: tensorsession_blocked_seconds{role="consumer"} > 900
        labels: {severity: info}
        annotations:
          summary: "A consumer has had nothing from {{ $labels.kind }} {{ $labels.resource }} for {{ $value | humanizeDuration }}."
          description: "Check the name, and that a producer is running."

      - alert: TensorsessionConsumerGroupBehind
        expr: tensorsession_map_group_oldest_wait_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "An item of {{ $labels.map }} has waited {{ $value | humanizeDuration }} for the group {{ $labels.consumer_group }}."

      - alert: TensorsessionDeadLetters
        expr: increase(tensorsession_map_dead_lettered_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Items of {{ $labels.map }} have failed too often, and have moved to its dead-letter map."

      - alert: TensorsessionTenantMemoryNearlyFull
        expr: tensorsession_used_bytes / tensorsession_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The tenant {{ $labels.tenant }} uses {{ $value | humanizePercentage }} of its memory."

      - alert: TensorsessionServerMemoryNearlyFull
        expr: max by (instance) (tensorsession_server_used_bytes / tensorsession_server_memory_limit_bytes) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its --max-memory."

      - alert: TensorsessionCallsFailing
        expr: rate(tensorsession_calls_total{status=~"RESOURCE_EXHAUSTED|INTERNAL|DATA_LOSS"}[5m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} calls of {{ $labels.tenant }} end with {{ $labels.status }}."
          description: "The caller's error names the limit that was reached. The server's log has any fault of its own."

      - alert: TensorsessionCallersRefused
        expr: max by (instance) (rate(tensorsession_server_unauthenticated_total[5m])) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing callers. One may still have a token that was revoked."
