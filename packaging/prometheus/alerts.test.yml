# `promtool test rules`: all is well for 20 minutes, and then everything goes wrong.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - series: 'up{job="keelmq", instance="a"}'
        values: 1x20 0x40
      - series: 'keelmq_ready{job="keelmq", instance="a"}'
        values: 1x20 0x40
      - series: 'keelmq_disk_low_on_space{job="keelmq", instance="a"}'
        values: 0x20 1x40
      - series: 'keelmq_scrub_damage{job="keelmq", instance="a"}'
        values: 0x20 1x40
      - series: 'keelmq_scrub_failed{job="keelmq", instance="a"}'
        values: 0x20 1x40
      - series: 'keelmq_rebuilt{job="keelmq", instance="a"}'
        values: 0x20 1x40
      - series: 'keelmq_uptime_seconds{job="keelmq", instance="a"}'
        values: 0+60x20 0+60x40
      - series: 'keelmq_cluster_disk_sick{job="keelmq", instance="a", member="b"}'
        values: 0x20 1x40
      - series: 'keelmq_disk_size_bytes{job="keelmq", instance="a"}'
        values: 1000x60
      - series: 'keelmq_disk_free_bytes{job="keelmq", instance="a"}'
        values: 490x20 480-10x40
      - series: 'keelmq_commit_latency_seconds_bucket{job="keelmq", instance="a", le="0.1"}'
        values: 0+10x20 200x40
      - series: 'keelmq_commit_latency_seconds_bucket{job="keelmq", instance="a", le="1.0"}'
        values: 0+10x60
      - series: 'keelmq_commit_latency_seconds_bucket{job="keelmq", instance="a", le="+Inf"}'
        values: 0+10x60
      - series: 'keelmq_store_oldest_message_age_seconds{job="keelmq", instance="a"}'
        values: 0x20 4000x40
      - series: 'keelmq_store_messages_dropped_total{job="keelmq", instance="a", cause="overflow"}'
        values: 7x20 8+1x40
      - series: 'keelmq_store_messages_dropped_total{job="keelmq", instance="a", cause="purged"}'
        values: 0+1x60
      - series: 'keelmq_messages_dropped_total{job="keelmq", instance="a", cause="slow_consumer"}'
        values: 7x20 8+1x40
      - series: 'keelmq_cluster_nodes{job="keelmq", instance="a", state="down"}'
        values: 0x20 1x40
      - series: 'keelmq_cluster_nodes{job="keelmq", instance="a", state="serving"}'
        values: 3x20 2x40
      - series: 'keelmq_cluster_leaderless_shards{job="keelmq", instance="a"}'
        values: 0x20 2x40
      - series: 'keelmq_cluster_replication_lag_entries{job="keelmq", instance="a", member="b"}'
        values: 3x20 5000x40
      - series: 'keelmq_bridge_up{job="keelmq", instance="a", bridge="hub"}'
        values: 1x20 0x40
      - series: 'keelmq_bridge_up{job="keelmq", instance="b", bridge="hub"}'
        values: 0x60
      - series: 'keelmq_large_queue_bytes{job="keelmq", instance="a", kind="session", name="gone"}'
        values: _x21 3221225472x39
      - series: 'keelmq_large_queue_refusing{job="keelmq", instance="a", kind="session", name="gone"}'
        values: _x21 0x20 1x18
      - series: 'keelmq_cluster_config_differs{job="keelmq", instance="a", part="acl_file"}'
        values: 0x20 1x40
      - series: 'keelmq_bridge_dead_letters{job="keelmq", instance="a", bridge="hub"}'
        values: 0x20 2x40
      - series: 'keelmq_bridge_removed_messages{job="keelmq", instance="a", bridge="hbu"}'
        values: 0x20 9x40
      - series: 'keelmq_queue_blocked_messages{job="keelmq", instance="a", group="workers"}'
        values: 0x20 3x40
      - series: 'keelmq_cap_used{job="keelmq", instance="a", cap="max_sessions"}'
        values: 700x20 900x40
      - series: 'keelmq_cap_limit{job="keelmq", instance="a", cap="max_sessions"}'
        values: 1000x60
      - series: 'keelmq_connections_evicted_total{job="keelmq", instance="a"}'
        values: 7x20 8+1x40
    alert_rule_test:
      - alertname: KeelMQQueueLarge
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: keelmq, kind: session, name: gone, severity: warning }
            exp_annotations: { summary: "The session gone holds 3GiB, much of the disk" }
      - alertname: KeelMQQueueRefusing
        eval_time: 30m
        exp_alerts: []
    promql_expr_test:
      - expr: ALERTS
        eval_time: 20m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - { labels: '{alertname="KeelMQDown"}', value: 1 }
          - { labels: '{alertname="KeelMQNotReady"}', value: 1 }
          - { labels: '{alertname="KeelMQDiskFull"}', value: 1 }
          - { labels: '{alertname="KeelMQDiskFillingUp"}', value: 1 }
          - { labels: '{alertname="KeelMQDataDamaged"}', value: 1 }
          - { labels: '{alertname="KeelMQScrubFailing"}', value: 1 }
          - { labels: '{alertname="KeelMQNodeRebuilt"}', value: 1 }
          - { labels: '{alertname="KeelMQDiskSick"}', value: 1 }
          - { labels: '{alertname="KeelMQQueueLarge"}', value: 1 }
          - { labels: '{alertname="KeelMQQueueRefusing"}', value: 1 }
          - { labels: '{alertname="KeelMQCapNear"}', value: 1 }
          - { labels: '{alertname="KeelMQEvicting"}', value: 1 }
          - { labels: '{alertname="KeelMQNodesDiffer"}', value: 1 }
          - { labels: '{alertname="KeelMQSlowCommits"}', value: 1 }
          - { labels: '{alertname="KeelMQConsumerBehind"}', value: 1 }
          - { labels: '{alertname="KeelMQQueuesDropping"}', value: 1 }
          - { labels: '{alertname="KeelMQSlowConsumer"}', value: 1 }
          - { labels: '{alertname="KeelMQMemberDown"}', value: 1 }
          - { labels: '{alertname="KeelMQShardsUnavailable"}', value: 1 }
          - { labels: '{alertname="KeelMQReplicationLag"}', value: 1 }
          - { labels: '{alertname="KeelMQBridgeDown"}', value: 1 }
          - { labels: '{alertname="KeelMQBridgeDeadLetters"}', value: 1 }
          - { labels: '{alertname="KeelMQBridgeRemoved"}', value: 1 }
          - { labels: '{alertname="KeelMQJobsBlocked"}', value: 1 }
