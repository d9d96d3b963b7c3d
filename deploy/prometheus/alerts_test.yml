# Run with `promtool test rules alerts_test.yml`. In each test ps-0 has the fault, and ps-1 comes
# close or looks alike without having it.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: ServerDown
    interval: 1m
    input_series:
      - series: 'up{job="stepwell", instance="ps-0"}'
        values: 1 0x60
      - series: 'stepwell_ready{job="stepwell", instance="ps-0"}'
        values: 1 stale
      - series: 'up{job="stepwell", instance="ps-1"}'
        values: 0x60
    alert_rule_test:
      - alertname: StepwellServerDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwell, instance: ps-0}
            exp_annotations:
              summary: ps-0 cannot be scraped.
              description: Unless a standby has taken over, its models wait until it is back.

  # tests/telemetry/test_metrics.py has more of a pod's fates, for the dashboard as well.
  - name: ServerDown in Kubernetes
    interval: 1m
    input_series:
      - series: 'stepwell_ready{job="stepwell", namespace="a", pod="ps-0", instance="old-0"}'
        values: 1 stale
      - series: 'stepwell_ready{job="stepwell", namespace="a", pod="ps-1", instance="old-1"}'
        values: 1 stale
      - series: 'stepwell_ready{job="stepwell", namespace="a", pod="ps-1", instance="new-1"}'
        values: _ _ 1x60
      - series: 'stepwell_ready{job="stepwell", namespace="b", pod="ps-0", instance="other"}'
        values: 1x60
    alert_rule_test:
      - alertname: StepwellServerDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwell, namespace: a, pod: ps-0}
            exp_annotations:
              summary: ps-0 cannot be scraped.
              description: Unless a standby has taken over, its models wait until it is back.

  - name: NotReady
    interval: 1m
    input_series:
      - series: 'stepwell_ready{job="stepwell", instance="ps-0"}'
        values: 0x60
      - series: 'stepwell_ready{job="stepwell", instance="ps-1"}'
        values: 0x10 1x50
      - series: 'stepwell_ready{job="stepwell", instance="ps-2"}'
        values: 0x60
      - series: 'stepwell_copy_role{job="stepwell", instance="ps-2", shard="0", role="catching_up"}'
        values: 1x60
      - series: 'stepwell_ready{job="stepwell", instance="ps-3"}'
        values: 0x60
      - series: 'stepwell_copies_in_sync{job="stepwell", instance="ps-3", shard="0"}'
        values: 1x60
      - series: 'stepwell_min_copies{job="stepwell", instance="ps-3", shard="0"}'
        values: 2x60
    alert_rule_test:
      - alertname: StepwellNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0}
            exp_annotations:
              summary: ps-0 is migrating, stopping or out of descriptors.
              description: Its log says which.

  - name: ShardDown
    interval: 1m
    input_series:
      - series: 'stepwell_shard_up{job="stepwell", instance="ps-0", shard="1"}'
        values: 0x60
      - series: 'stepwell_shard_up{job="stepwell", instance="ps-1", shard="1"}'
        values: 1x29 0x30
    alert_rule_test:
      - alertname: StepwellShardDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwell, instance: ps-0, shard: "1"}
            exp_annotations:
              summary: The lead cannot use shard 1.
              description: Every model waits. The status page says why.

  - name: StorageFailed
    interval: 1m
    input_series:
      - series: 'stepwell_storage_failed{job="stepwell", instance="ps-0"}'
        values: 1x60
      - series: 'stepwell_storage_failed{job="stepwell", instance="ps-1"}'
        values: 0x60
    alert_rule_test:
      - alertname: StepwellStorageFailed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwell, instance: ps-0}
            exp_annotations:
              summary: Storage has failed on ps-0.
              description: Writes are refused. Mend the disk, and restart the server.

  - name: StateLost
    interval: 1m
    input_series:
      - series: 'stepwell_model_state_lost{job="stepwell", instance="ps-0", model="m"}'
        values: 1x60
      - series: 'stepwell_model_state_lost{job="stepwell", instance="ps-1", model="m"}'
        values: 0x60
    alert_rule_test:
      - alertname: StepwellStateLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwell, instance: ps-0, model: m}
            exp_annotations:
              summary: Model m has lost a part.
              description: Put back the shard's data directory, or a backup of them all.

  - name: ModelQuarantined
    interval: 1m
    input_series:
      - series: 'stepwell_model_quarantined{job="stepwell", instance="ps-0", model="m"}'
        values: 1x40 0x20
      - series: 'stepwell_model_quarantined{job="stepwell", instance="ps-0", model="sound"}'
        values: 0x60
    alert_rule_test:
      - alertname: StepwellModelQuarantined
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwell, instance: ps-0, model: m}
            exp_annotations:
              summary: Model m is damaged, or does not fit.
              description: The status page says which. Restore a checkpoint, make room, or delete it.
      - alertname: StepwellModelQuarantined
        eval_time: 50m
        exp_alerts: []

  - name: ModelDiverged
    interval: 1m
    input_series:
      - series: 'stepwell_model_diverged{job="stepwell", instance="ps-0", model="m"}'
        values: 1x60
      - series: 'stepwell_model_diverged{job="stepwell", instance="ps-1", model="m"}'
        values: 0x60
    alert_rule_test:
      - alertname: StepwellModelDiverged
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwell, instance: ps-0, model: m}
            exp_annotations:
              summary: Model m has diverged.
              description: A parameter is not finite. Restore a checkpoint.

  - name: RoundStuck
    interval: 1m
    input_series:
      - series: 'stepwell_model_waiting_seconds{job="stepwell", instance="ps-0", model="m"}'
        values: 0+60x60
      - series: 'stepwell_model_waiting_seconds{job="stepwell", instance="ps-1", model="m"}'
        values: 30x60
    alert_rule_test:
      - alertname: StepwellRoundStuck
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0, model: m}
            exp_annotations:
              summary: Model m has waited over 10 minutes for a worker.
              description: The status page names the worker.

  - name: JobStalled
    interval: 1m
    input_series:
      - series: 'stepwell_model_idle_seconds{job="stepwell", instance="ps-0", model="m"}'
        values: 60+60x60
      - series: 'stepwell_model_workers{job="stepwell", instance="ps-0", model="m", state="working"}'
        values: 2x60
      - series: 'stepwell_model_waiting_seconds{job="stepwell", instance="ps-0", model="m"}'
        values: 0x60
      - series: 'stepwell_model_idle_seconds{job="stepwell", instance="ps-1", model="m"}'
        values: 60+60x60
      - series: 'stepwell_model_workers{job="stepwell", instance="ps-1", model="m", state="working"}'
        values: 0x60
      - series: 'stepwell_model_waiting_seconds{job="stepwell", instance="ps-1", model="m"}'
        values: 0x60
    alert_rule_test:
      - alertname: StepwellJobStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0, model: m}
            exp_annotations:
              summary: Model m has taken no step for 30 minutes.
              description: Its workers have not finished. They may have died, or be refused.

  - name: SlowWorker
    interval: 1m
    input_series:
      - series: 'stepwell_worker_delay_seconds_total{job="stepwell", instance="ps-0", model="m", worker="3"}'
        values: 0+45x60
      - series: 'stepwell_worker_delay_seconds_total{job="stepwell", instance="ps-1", model="m", worker="3"}'
        values: 0+6x60
    alert_rule_test:
      - alertname: StepwellSlowWorker
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: info, job: stepwell, instance: ps-0, model: m, worker: "3"}
            exp_annotations:
              summary: Worker 3 is holding up model m.
              description: Over half of the time goes on waiting for it alone.

  - name: PushesRefused
    interval: 1m
    input_series:
      - series: 'stepwell_pushes_refused_total{job="stepwell", instance="ps-0", reason="non_finite"}'
        values: 0+5x60
      - series: 'stepwell_pushes_refused_total{job="stepwell", instance="ps-1", reason="non_finite"}'
        values: 0x25 1x35
    alert_rule_test:
      - alertname: StepwellPushesRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0, reason: non_finite}
            exp_annotations:
              summary: ps-0 keeps refusing pushes as non_finite.
              description: The workers' errors say why.

  - name: SnapshotsFailing
    interval: 1m
    input_series:
      - series: 'stepwell_snapshots_total{job="stepwell", instance="ps-0", result="failed"}'
        values: 0+1x60
      - series: 'stepwell_snapshots_total{job="stepwell", instance="ps-1", result="failed"}'
        values: 1x60
    alert_rule_test:
      - alertname: StepwellSnapshotsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0, result: failed}
            exp_annotations:
              summary: Snapshots keep failing on ps-0.
              description: The log says why.

  - name: SnapshotOld
    interval: 1m
    input_series:
      - series: 'stepwell_model_snapshot_age_seconds{job="stepwell", instance="ps-0", model="m"}'
        values: 4000x60
      - series: 'stepwell_model_step{job="stepwell", instance="ps-0", model="m"}'
        values: 9x60
      - series: 'stepwell_model_snapshot_step{job="stepwell", instance="ps-0", model="m"}'
        values: 5x60
      - series: 'stepwell_model_snapshot_age_seconds{job="stepwell", instance="ps-1", model="m"}'
        values: 4000x60
      - series: 'stepwell_model_step{job="stepwell", instance="ps-1", model="m"}'
        values: 9x60
      - series: 'stepwell_model_snapshot_step{job="stepwell", instance="ps-1", model="m"}'
        values: 9x60
      - series: 'stepwell_model_snapshot_age_seconds{job="stepwell", instance="ps-2", model="m"}'
        values: 4000x60
      - series: 'stepwell_model_step{job="stepwell", instance="ps-2", model="m"}'
        values: 9x60
      - series: 'stepwell_model_snapshot_step{job="stepwell", instance="ps-2", model="m"}'
        values: 5x60
      - series: 'stepwell_server_info{job="stepwell", instance="ps-0", durability="snapshot"}'
        values: 1x60
      - series: 'stepwell_server_info{job="stepwell", instance="ps-1", durability="snapshot"}'
        values: 1x60
      - series: 'stepwell_server_info{job="stepwell", instance="ps-2", durability="journal"}'
        values: 1x60
    alert_rule_test:
      - alertname: StepwellSnapshotOld
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0, model: m}
            exp_annotations:
              summary: Model m has had no snapshot for an hour.
              description: There is no journal, so a crash would lose the steps since.

  - name: DiskLow
    interval: 1m
    input_series:
      - series: 'stepwell_disk_free_bytes{job="stepwell", instance="ps-0"}'
        values: 15x60
      - series: 'stepwell_disk_needed_bytes{job="stepwell", instance="ps-0"}'
        values: 10x60
      - series: 'stepwell_disk_size_bytes{job="stepwell", instance="ps-0"}'
        values: 100x60
      - series: 'stepwell_disk_free_bytes{job="stepwell", instance="ps-1"}'
        values: 25x60
      - series: 'stepwell_disk_needed_bytes{job="stepwell", instance="ps-1"}'
        values: 10x60
      - series: 'stepwell_disk_size_bytes{job="stepwell", instance="ps-1"}'
        values: 100x60
    alert_rule_test:
      - alertname: StepwellDiskLow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0}
            exp_annotations:
              summary: ps-0 has under 10% of its disk to spare.
              description: Delete checkpoints or models, or enlarge the volume, before pushes are refused.

  - name: MemoryFull
    interval: 1m
    input_series:
      - series: 'stepwell_memory_reserved_bytes{job="stepwell", instance="ps-0"}'
        values: 99x60
      - series: 'stepwell_memory_limit_bytes{job="stepwell", instance="ps-0"}'
        values: 100x60
      - series: 'stepwell_memory_reserved_bytes{job="stepwell", instance="ps-1"}'
        values: 80x60
      - series: 'stepwell_memory_limit_bytes{job="stepwell", instance="ps-1"}'
        values: 100x60
    alert_rule_test:
      - alertname: StepwellMemoryFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0}
            exp_annotations:
              summary: ps-0 has reserved over 95% of its tensor memory.
              description: Pushes may spill to disk. Raise --memory-limit, or delete models.

  - name: WritesStalled
    interval: 1m
    input_series:
      - series: 'stepwell_rocksdb_writes_stalled{job="stepwell", instance="ps-0"}'
        values: 1x60
      - series: 'stepwell_rocksdb_writes_stalled{job="stepwell", instance="ps-1"}'
        values: 0x60
    alert_rule_test:
      - alertname: StepwellWritesStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0}
            exp_annotations:
              summary: RocksDB is holding writes back on ps-0.
              description: The disk cannot keep up with its flushes and compactions.

  - name: NoPrimary
    interval: 1m
    input_series:
      - series: 'stepwell_copy_role{job="stepwell", instance="ps-0", shard="0", role="primary"}'
        values: 0x60
      - series: 'stepwell_copy_role{job="stepwell", instance="ps-1", shard="1", role="primary"}'
        values: 1x20 0x40
      - series: 'stepwell_copy_role{job="stepwell", instance="ps-2", shard="1", role="primary"}'
        values: 0x21 1x39
    alert_rule_test:
      - alertname: StepwellNoPrimary
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwell, shard: "0"}
            exp_annotations:
              summary: Shard 0 has no primary.
              description: Every model waits. Its copies' status pages say why.

  - name: TooFewCopies
    interval: 1m
    input_series:
      - series: 'stepwell_copies_in_sync{job="stepwell", instance="ps-0", shard="0"}'
        values: 1x60
      - series: 'stepwell_min_copies{job="stepwell", instance="ps-0", shard="0"}'
        values: 2x60
      - series: 'stepwell_copies_in_sync{job="stepwell", instance="ps-1", shard="1"}'
        values: 1x60
      - series: 'stepwell_min_copies{job="stepwell", instance="ps-1", shard="1"}'
        values: 1x60
    alert_rule_test:
      - alertname: StepwellTooFewCopies
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwell, instance: ps-0, shard: "0"}
            exp_annotations:
              summary: Shard 0 has fewer copies in sync than --min-copies.
              description: Every model waits until a standby has caught up.

  - name: NoStandby
    interval: 1m
    input_series:
      - series: 'stepwell_copies_in_sync{job="stepwell", instance="ps-0", shard="0"}'
        values: 1x60
      - series: 'stepwell_copies_in_sync{job="stepwell", instance="ps-1", shard="1"}'
        values: 2x24 stale
      - series: 'stepwell_copies_in_sync{job="stepwell", instance="ps-2", shard="1"}'
        values: _x25 1x34
    alert_rule_test:
      - alertname: StepwellNoStandby
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, shard: "0"}
            exp_annotations:
              summary: Shard 0 has no standby in sync.
              description: It cannot fail over, and its primary's disk has the only copy.

  - name: StandbyNotInSync
    interval: 1m
    input_series:
      - series: 'stepwell_copy_role{job="stepwell", instance="ps-0", shard="0", role="catching_up"}'
        values: 1x60
      - series: 'stepwell_copy_role{job="stepwell", instance="ps-1", shard="0", role="catching_up"}'
        values: 1x25 0x35
      - series: 'stepwell_copy_role{job="stepwell", instance="ps-1", shard="0", role="in_sync"}'
        values: 0x25 1x35
    alert_rule_test:
      - alertname: StepwellStandbyNotInSync
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0, shard: "0", role: catching_up}
            exp_annotations:
              summary: ps-0 has not caught up in 30 minutes.
              description: Its status page says if it has been refused. Otherwise its link or disk is too slow.

  - name: StandbyLagging
    interval: 1m
    input_series:
      - series: 'stepwell_standby_lag_seconds{job="stepwell", instance="ps-0", shard="0"}'
        values: 90x60
      - series: 'stepwell_copy_role{job="stepwell", instance="ps-0", shard="0", role="in_sync"}'
        values: 1x60
      - series: 'stepwell_standby_lag_seconds{job="stepwell", instance="ps-1", shard="0"}'
        values: 90x60
      - series: 'stepwell_copy_role{job="stepwell", instance="ps-1", shard="0", role="in_sync"}'
        values: 0x60
    alert_rule_test:
      - alertname: StepwellStandbyLagging
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0, shard: "0"}
            exp_annotations:
              summary: ps-0 applies steps over a minute after its primary.
              description: No step is at risk, but a failover would take longer. Give it more threads.

  - name: CopiesDiffer
    interval: 1m
    input_series:
      - series: 'stepwell_hash_mismatches_total{job="stepwell", instance="ps-0", shard="0"}'
        values: 0x10 1 0x48
      - series: 'stepwell_hash_mismatches_total{job="stepwell", instance="ps-1", shard="0"}'
        values: 0x60
    alert_rule_test:
      - alertname: StepwellCopiesDiffer
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: stepwell, instance: ps-0, shard: "0"}
            exp_annotations:
              summary: The state of ps-0 has differed from its primary's.
              description: One of the two machines may be faulty. Its log names the model and the step.

  - name: BackupsFailing
    interval: 1m
    input_series:
      - series: 'stepwell_backup_failed{job="stepwell", instance="ps-0"}'
        values: 1x60
      - series: 'stepwell_backup_failed{job="stepwell", instance="ps-1"}'
        values: 0x20 1x5 0x35
    alert_rule_test:
      - alertname: StepwellBackupsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0}
            exp_annotations:
              summary: Backups keep failing on ps-0.
              description: The status page says why.

  - name: BackupOld
    interval: 1m
    input_series:
      - series: 'stepwell_backup_age_seconds{job="stepwell", instance="ps-0"}'
        values: 2400+60x60
      - series: 'stepwell_backup_interval_seconds{job="stepwell", instance="ps-0"}'
        values: 300x60
      - series: 'stepwell_backup_age_seconds{job="stepwell", instance="ps-1"}'
        values: 2400+60x60
      - series: 'stepwell_backup_interval_seconds{job="stepwell", instance="ps-1"}'
        values: 3600x60
    alert_rule_test:
      - alertname: StepwellBackupOld
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0}
            exp_annotations:
              summary: The last backup of ps-0 is overdue.
              description: Uploads are failing, stalled or too slow.

  - name: BackupIncomplete
    interval: 1m
    input_series:
      - series: 'stepwell_backup_incomplete{job="stepwell", instance="ps-0"}'
        values: 1x60
      - series: 'stepwell_backup_incomplete{job="stepwell", instance="ps-1"}'
        values: 0x60
    alert_rule_test:
      - alertname: StepwellBackupIncomplete
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: stepwell, instance: ps-0}
            exp_annotations:
              summary: The last backup of ps-0 lacks the latest step of a model.
              description: The status page says which, and why.
