# Prometheus rules for `gpu-trace watch --metrics`. They expect the scrape job to be called gpu-trace.
groups:
  - name: gpu-trace
    rules:
      - alert: GpuJobStalled
        expr: gpu_trace_open_incidents > 0
        labels:
          severity: critical
        annotations:
          summary: "A GPU job on {{ $labels.instance }} makes no progress: {{ $labels.kind }}"
          description: "On that node, open the newest saved dump with `gpu-trace report`."

      - alert: GpuJobsStallRepeatedly
        expr: sum without (kind) (increase(gpu_trace_incidents_total[1h])) >= 3
        labels:
          severity: warning
        annotations:
          summary: "GPU jobs on {{ $labels.instance }} have stalled three times or more in an hour"

      - alert: GpuTraceNotWatching
        expr: >
          up{job="gpu-trace"} == 0
          or time() - gpu_trace_last_poll_timestamp_seconds > 300
          or gpu_trace_unreadable_processes > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "gpu-trace on {{ $labels.instance }} is down, or cannot see every GPU process"
