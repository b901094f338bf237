# Alert rules for Prometheus. A cluster is the targets that share a `job` and, if they have one, a `namespace`.
groups:
  - name: rangelog
    rules:
      # A dead cluster has no metrics, and under Kubernetes no targets either. So this looks for a cluster that had
      # metrics within the last day or has a job named for it, and failing those for there being no cluster at all.
      - alert: RangelogAbsent
        expr: |
          (
            group by (job, namespace) (last_over_time(rangelog_ready[1d]) or up{job=~"rangelog.*"})
            unless group by (job, namespace) (rangelog_ready)
          )
          or on () absent(rangelog_ready)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No node answers scrapes. Start the nodes, or mend the network or Prometheus's login."
      - alert: RangelogNodeUnreachable
        expr: up{job=~"rangelog.*"} == 0 or (up == 0 and on (job, instance) last_over_time(rangelog_ready[1d]))
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes. Start it, or mend the network."
      - alert: RangelogNodeDead
        expr: max by (job, namespace) (rangelog_dead_nodes) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The cluster does not hear from one of its nodes. `rangelog cluster status` says which."
      - alert: RangelogNodeNotReady
        expr: rangelog_ready == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} cannot serve. Its /readyz says why."
      - alert: RangelogUnavailable
        expr: max by (job, namespace) (rangelog_ready) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "No node can serve. Bring back a majority of them."
      - alert: RangelogUnderReplicated
        expr: max by (job, namespace) (rangelog_under_replicated_segments) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Some segments lack a copy. Stop no other node, and see `rangelog cluster status`."
      - alert: RangelogDiskFull
        expr: rangelog_disk_full == 1
        labels: { severity: critical }
        annotations:
          summary: "Node {{ $labels.node }} refuses new records. Shorten retention, or add disk."
      - alert: RangelogDiskFilling
        expr: (rangelog_disk_free_bytes - rangelog_disk_reserve_bytes) / rangelog_disk_size_bytes < 0.15
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} has under 15% of its disk left to use. `rangelog topic list` shows what takes it."
      - alert: RangelogDiskFullSoon
        expr: predict_linear(rangelog_disk_free_bytes[1h], 12 * 3600) < rangelog_disk_reserve_bytes
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "At this rate node {{ $labels.node }} refuses records within 12 hours. Shorten retention, or add disk."
      - alert: RangelogMirrorStuck
        expr: max by (job, namespace, mirror) (rangelog_mirror_problems) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Mirror {{ $labels.mirror }} does not copy all that it should. `rangelog mirror status` says why."
      - alert: RangelogProducesFail
        expr: rate(rangelog_produce_failures_total[2m]) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Produces through node {{ $labels.node }} keep failing. The console shows which ranges are down."
      - alert: RangelogProducesSlow
        expr: histogram_quantile(0.99, rate(rangelog_produce_seconds_bucket[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Produces through node {{ $labels.node }} take over a second. Look at disks, network and CPU."
      - alert: RangelogFailoversRecur
        expr: sum by (job, namespace) (increase(rangelog_failovers_total[10m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Primaries keep being replaced. Find the node that stalls, or raise liveness.timeout."
      - alert: RangelogDiskDamagesData
        expr: increase(rangelog_scrub_repairs_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} had damaged copies mended. If that recurs, replace its disk."
      - alert: RangelogRangesUncleanable
        expr: max by (job, namespace) (rangelog_uncleanable_ranges) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "A compacted topic cannot be cleaned, and keeps growing. `rangelog topic describe` says why."
      - alert: RangelogObjectStoreFails
        expr: sum by (job, namespace) (increase(rangelog_tier_failures_total[2m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Uploads or cold reads keep failing, so disks may fill. The nodes' logs say what the object store answers."
      - alert: RangelogGroupFallsBehind
        expr: |
          max by (job, namespace, group, topic) (rangelog_group_lag) > 1000
          and max by (job, namespace, group, topic) (deriv(rangelog_group_lag[10m])) >= 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A group is behind in {{ $labels.topic }}, and is not catching up. See `rangelog group describe`."
      - alert: RangelogTransactionHoldsReaders
        expr: max by (job, namespace, topic) (rangelog_open_transaction_age_seconds) > 900
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "A transaction holds back the readers of {{ $labels.topic }}. `rangelog topic describe` says which."
      - alert: RangelogDeadLetters
        expr: increase(rangelog_queue_dead_letters_total[15m]) > 0
        labels: { severity: info }
        annotations:
          summary: "A queue has given up on records. They are in a topic whose name ends in .dead-letter."
      - alert: RangelogRefusingConnections
        expr: increase(rangelog_refused_connections_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} is at a limit on connections. Its log says which."
