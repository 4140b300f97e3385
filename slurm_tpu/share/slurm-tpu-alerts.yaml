# Prometheus alert rules for the textfile that `slurm-tpu reconcile` writes.
groups:
  - name: slurm-tpu
    rules:
      - alert: SlurmTpuReconcilerStopped
        expr: time() - slurm_tpu_heartbeat_timestamp_seconds > 300
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} has finished no reconcile pass for five minutes"
          description: "TPUs can leak. Run `slurm-tpu reconcile` by hand: it prints what is wrong."

      - alert: SlurmTpuMetricsMissing
        expr: absent(slurm_tpu_heartbeat_timestamp_seconds)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No slurm-tpu metrics arrive"
          description: "Check that metrics_file is in node_exporter's textfile directory."

      - alert: SlurmTpuReconcileFailing
        expr: slurm_tpu_reconcile_errors > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Every reconcile pass of {{ $labels.cluster }} ends with errors"
          description: "`slurm-tpu reconcile --dry-run` and `slurm-tpu check` show them."

      # Longer than orphan_grace, after which reconcile should have removed it.
      - alert: SlurmTpuLeak
        expr: slurm_tpu_leaked_tpus > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.nodeset }} is paying for TPUs that Slurm has no use for"
          description: "`slurm-tpu status --active` names them, and `slurm-tpu explain NODE` says why."

      - alert: SlurmTpuUnmanaged
        expr: slurm_tpu_unmanaged_tpus > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} is paying for TPUs that its config no longer claims"
          description: "Nothing will release them. `slurm-tpu status` names each one, with the fix."

      - alert: SlurmTpuJobStalled
        expr: slurm_tpu_job_stalled == 1
        labels: {severity: critical}
        annotations:
          summary: "A job has waited three minutes beside usable slices of {{ $labels.nodeset }}"
          description: "`slurm-tpu status` names the job, and gives Slurm's Reason."

      - alert: SlurmTpuBreakerOpen
        expr: slurm_tpu_breaker_open == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.nodeset }} takes no jobs, as its new TPUs keep failing"
          description: "Fix the cause, then run `slurm-tpu reset {{ $labels.nodeset }}`."

      - alert: SlurmTpuRequestsRejected
        expr: increase(slurm_tpu_failures_total{class=~"permission|invalid|config|conflict|not_found"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.nodeset }} cannot get TPUs ({{ $labels.class }})"
          description: "Waiting will not help. Run `slurm-tpu check`."

      - alert: SlurmTpuNoCapacity
        expr: increase(slurm_tpu_failures_total{class="capacity"}[30m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.nodeset }} has been short of capacity for an hour"
          description: "Add zones or rungs to its capacity. `slurm-tpu usage --zones` shows refusals."

      - alert: SlurmTpuIdleJob
        expr: slurm_tpu_idle_jobs > 0
        labels: {severity: warning}
        annotations:
          summary: "A job on {{ $labels.nodeset }} holds TPU chips and uses none"
          description: "`slurm-tpu status` names the job, its owner and its cost."

      - alert: SlurmTpuChipUseUnknown
        expr: sum by (cluster, nodeset) (slurm_tpu_job_chips{state="unknown"} > 0) == sum by (cluster, nodeset) (slurm_tpu_job_chips)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Nothing is known of what the jobs on {{ $labels.nodeset }} do with their chips"
          description: "No idle job is noticed there. `slurm-tpu status` says if the hosts cannot be asked."

      - alert: SlurmTpuChipError
        expr: increase(slurm_tpu_chip_errors_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "libtpu has reported a fault or a hang on {{ $labels.nodeset }}"
          description: "The event log has it as chip_error, and `slurm-tpu explain JOB` shows it."
