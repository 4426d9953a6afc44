# Example alerts for Prometheus. They need SLOTGUARD_METRICS_FILE.
groups:
  - name: slotguard
    rules:
      - alert: SlotguardDown
        expr: time() - slotguard_heartbeat_timestamp_seconds > 180
        labels: {severity: critical}
        annotations: {summary: "Jobs on {{ $labels.instance }} are unguarded"}
      - alert: SlotguardAbsent
        expr: max_over_time(slotguard_settings_valid[1d]) unless slotguard_settings_valid
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} no longer has slotguard's metrics"}
      - alert: SlotguardUnhealthy
        expr: slotguard_healthy == 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} would not hold a job: run slotguard doctor"}
      - alert: SlotguardSettingsRefused
        expr: slotguard_settings_valid == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} runs on its last good settings"}
      - alert: SlotguardTrouble
        expr: increase(slotguard_troubles_total[30m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.event }} on {{ $labels.instance }}: see its journal"}
      - alert: SlotguardStopsManyJobs
        expr: sum(increase(slotguard_violations_total{action=~"hold|evict"}[1h])) > 0.1 * sum(slotguard_jobs) + 10
        labels: {severity: warning}
        annotations: {summary: "Many jobs are being stopped: see slotguard report"}
