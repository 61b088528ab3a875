# promtool test rules alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a stall alerts while it lasts
    interval: 1m
    input_series:
      - { series: 'gpu_trace_open_incidents{instance="a", kind="peer_absent"}', values: 0 0 1 1 0 }
      - { series: 'gpu_trace_open_incidents{instance="a", kind="copy_stuck"}', values: 0x4 }
    alert_rule_test:
      - { eval_time: 1m, alertname: GpuJobStalled }
      - eval_time: 2m
        alertname: GpuJobStalled
        exp_alerts:
          - exp_labels: { instance: a, kind: peer_absent, severity: critical }
            exp_annotations:
              summary: "A GPU job on a makes no progress: peer_absent"
              description: "On that node, open the newest saved dump with `gpu-trace report`."
      - { eval_time: 4m, alertname: GpuJobStalled }

  - name: stalls of any kind add up
    interval: 1m
    input_series:
      - { series: 'gpu_trace_incidents_total{instance="a", kind="peer_absent"}', values: 0x10 1x10 2x100 }
      - { series: 'gpu_trace_incidents_total{instance="a", kind="copy_stuck"}', values: 0x30 1x90 }
    alert_rule_test:
      - { eval_time: 30m, alertname: GpuJobsStallRepeatedly }
      - eval_time: 40m
        alertname: GpuJobsStallRepeatedly
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations: { summary: GPU jobs on a have stalled three times or more in an hour }
      - { eval_time: 100m, alertname: GpuJobsStallRepeatedly }

  - name: a watcher that is down, held up or blind alerts
    interval: 1m
    input_series:
      - { series: 'up{instance="down", job="gpu-trace"}', values: 0x15 }
      - { series: 'up{instance="other", job="node"}', values: 0x15 }
      - { series: 'gpu_trace_last_poll_timestamp_seconds{instance="held"}', values: 0x15 }
      - { series: 'gpu_trace_last_poll_timestamp_seconds{instance="well"}', values: 0+60x15 }
      - { series: 'gpu_trace_unreadable_processes{instance="blind"}', values: 1x15 }
    alert_rule_test:
      - { eval_time: 4m, alertname: GpuTraceNotWatching }
      - eval_time: 12m
        alertname: GpuTraceNotWatching
        exp_alerts:
          - exp_labels: { instance: down, job: gpu-trace, severity: warning }
            exp_annotations: { summary: "gpu-trace on down is down, or cannot see every GPU process" }
          - exp_labels: { instance: held, severity: warning }
            exp_annotations: { summary: "gpu-trace on held is down, or cannot see every GPU process" }
          - exp_labels: { instance: blind, severity: warning }
            exp_annotations: { summary: "gpu-trace on blind is down, or cannot see every GPU process" }
