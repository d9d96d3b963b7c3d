# Alerts for Stepwell. docs/monitoring.md describes them, and alerts_test.yml tests them.
groups:
  - name: stepwell
    rules:
      # Pods are matched by name, because a pod's address changes, and one with no address has no
      # `up`. Once the alert fires, only being ready clears it, since a crash loop answers some
      # scrapes.
      - alert: StepwellServerDown
        expr: |
          group by (job, namespace, pod) (last_over_time(stepwell_ready{pod!=""}[1d]))
          unless on (job, namespace, pod) (
            stepwell_ready == 1
            or stepwell_ready unless on (job, namespace, pod)
              ALERTS{alertname="StepwellServerDown", alertstate="firing"}
          )
          or up{pod=""} == 0 and on (job, instance) last_over_time(stepwell_ready[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} cannot be scraped."
          description: Unless a standby has taken over, its models wait until it is back.

      # Copies that wait for each other have their own alerts.
      - alert: StepwellNotReady
        expr: |
          stepwell_ready == 0
          unless on (job, instance) stepwell_copy_role{role="catching_up"} == 1
          unless on (job, instance) stepwell_copies_in_sync < stepwell_min_copies
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is migrating, stopping or out of descriptors."
          description: Its log says which.

      - alert: StepwellShardDown
        expr: stepwell_shard_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The lead cannot use shard {{ $labels.shard }}."
          description: Every model waits. The status page says why.

      - alert: StepwellStorageFailed
        expr: stepwell_storage_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "Storage has failed on {{ $labels.instance }}."
          description: Writes are refused. Mend the disk, and restart the server.

      - alert: StepwellStateLost
        expr: stepwell_model_state_lost == 1
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} has lost a part."
          description: Put back the shard's data directory, or a backup of them all.

      - alert: StepwellModelQuarantined
        expr: stepwell_model_quarantined == 1
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} is damaged, or does not fit."
          description: The status page says which. Restore a checkpoint, make room, or delete it.

      - alert: StepwellModelDiverged
        expr: stepwell_model_diverged == 1
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} has diverged."
          description: A parameter is not finite. Restore a checkpoint.

      - alert: StepwellRoundStuck
        expr: stepwell_model_waiting_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "Model {{ $labels.model }} has waited over 10 minutes for a worker."
          description: The status page names the worker.

      - alert: StepwellJobStalled
        expr: |
          stepwell_model_idle_seconds > 1800
          and on (job, instance, model) stepwell_model_workers{state="working"} > 0
          and on (job, instance, model) stepwell_model_waiting_seconds == 0
        labels: {severity: warning}
        annotations:
          summary: "Model {{ $labels.model }} has taken no step for 30 minutes."
          description: Its workers have not finished. They may have died, or be refused.

      - alert: StepwellSlowWorker
        expr: rate(stepwell_worker_delay_seconds_total[10m]) > 0.5
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Worker {{ $labels.worker }} is holding up model {{ $labels.model }}."
          description: Over half of the time goes on waiting for it alone.

      - alert: StepwellPushesRefused
        expr: rate(stepwell_pushes_refused_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing pushes as {{ $labels.reason }}."
          description: The workers' errors say why.

      - alert: StepwellSnapshotsFailing
        expr: increase(stepwell_snapshots_total{result="failed"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Snapshots keep failing on {{ $labels.instance }}."
          description: The log says why.

      - alert: StepwellSnapshotOld
        expr: |
          stepwell_model_snapshot_age_seconds > 3600
          and stepwell_model_step > stepwell_model_snapshot_step
          and on (job, instance) stepwell_server_info{durability="snapshot"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Model {{ $labels.model }} has had no snapshot for an hour."
          description: There is no journal, so a crash would lose the steps since.

      - alert: StepwellDiskLow
        expr: stepwell_disk_free_bytes - stepwell_disk_needed_bytes < 0.1 * stepwell_disk_size_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has under 10% of its disk to spare."
          description: Delete checkpoints or models, or enlarge the volume, before pushes are refused.

      - alert: StepwellMemoryFull
        expr: stepwell_memory_reserved_bytes / stepwell_memory_limit_bytes > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has reserved over 95% of its tensor memory."
          description: Pushes may spill to disk. Raise --memory-limit, or delete models.

      - alert: StepwellWritesStalled
        expr: stepwell_rocksdb_writes_stalled == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "RocksDB is holding writes back on {{ $labels.instance }}."
          description: The disk cannot keep up with its flushes and compactions.

      - alert: StepwellNoPrimary
        expr: max by (job, namespace, shard) (stepwell_copy_role{role="primary"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} has no primary."
          description: Every model waits. Its copies' status pages say why.

      - alert: StepwellTooFewCopies
        expr: stepwell_copies_in_sync < stepwell_min_copies
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} has fewer copies in sync than --min-copies."
          description: Every model waits until a standby has caught up.

      - alert: StepwellNoStandby
        expr: max by (job, namespace, shard) (stepwell_copies_in_sync) < 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} has no standby in sync."
          description: It cannot fail over, and its primary's disk has the only copy.

      - alert: StepwellStandbyNotInSync
        expr: stepwell_copy_role{role="catching_up"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not caught up in 30 minutes."
          description: Its status page says if it has been refused. Otherwise its link or disk is too slow.

      - alert: StepwellStandbyLagging
        expr: |
          stepwell_standby_lag_seconds > 60
          and on (job, instance) stepwell_copy_role{role="in_sync"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} applies steps over a minute after its primary."
          description: No step is at risk, but a failover would take longer. Give it more threads.

      # The window keeps the alert firing after a restart resets the counter.
      - alert: StepwellCopiesDiffer
        expr: max_over_time(stepwell_hash_mismatches_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The state of {{ $labels.instance }} has differed from its primary's."
          description: One of the two machines may be faulty. Its log names the model and the step.

      - alert: StepwellBackupsFailing
        expr: stepwell_backup_failed == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Backups keep failing on {{ $labels.instance }}."
          description: The status page says why.

      - alert: StepwellBackupOld
        expr: stepwell_backup_age_seconds > 2 * (stepwell_backup_interval_seconds > 0) + 1800
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The last backup of {{ $labels.instance }} is overdue."
          description: Uploads are failing, stalled or too slow.

      - alert: StepwellBackupIncomplete
        expr: stepwell_backup_incomplete == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The last backup of {{ $labels.instance }} lacks the latest step of a model."
          description: The status page says which, and why.
