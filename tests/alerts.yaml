# promtool's unit tests of deploy/alerts.yaml. Each sample is a minute.
rule_files: [../deploy/alerts.yaml]
tests:
  - name: a healthy cluster raises nothing, nor does another program's dead target
    interval: 1m
    input_series:
      - { series: 'up{job="kubernetes-pods",namespace="a",instance="1"}', values: 1x20 }
      - { series: 'rangelog_ready{job="kubernetes-pods",namespace="a",instance="1"}', values: 1x20 }
      - { series: 'up{job="kubernetes-pods",namespace="a",instance="other"}', values: 0x20 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 15m, exp_samples: [] }

  - name: a cluster whose nodes are all dead is critical, beside one that lives
    interval: 1m
    input_series:
      - { series: 'up{job="rangelog",instance="1"}', values: 1x4 0x15 }
      - { series: 'rangelog_ready{job="rangelog",instance="1"}', values: 1x4 stale }
      - { series: 'rangelog_ready{job="rangelog-other",instance="2"}', values: 1x20 }
    promql_expr_test:
      - expr: &critical count by (alertname, job, namespace) (ALERTS{alertstate="firing",severity="critical"})
        eval_time: 7m
        exp_samples: [{ labels: '{alertname="RangelogAbsent",job="rangelog"}', value: 1 }]

  - name: pods that do not answer are noticed under any job's name
    interval: 1m
    input_series:
      - { series: 'up{job="kubernetes-pods",namespace="a",instance="1"}', values: 1x4 0x15 }
      - { series: 'rangelog_ready{job="kubernetes-pods",namespace="a",instance="1"}', values: 1x4 stale }
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples:
          - { labels: '{alertname="RangelogAbsent",severity="critical"}', value: 1 }
          - { labels: '{alertname="RangelogNodeUnreachable",severity="warning"}', value: 1 }

  - name: pods that are gone with their targets are critical, and so is one namespace that cannot serve
    interval: 1m
    input_series:
      - { series: 'rangelog_ready{job="kubernetes-pods",namespace="gone",instance="1"}', values: 1x4 stale }
      - { series: 'rangelog_ready{job="kubernetes-pods",namespace="stuck",instance="2"}', values: 0x20 }
      - { series: 'rangelog_ready{job="kubernetes-pods",namespace="well",instance="3"}', values: 1x20 }
    promql_expr_test:
      - expr: *critical
        eval_time: 7m
        exp_samples:
          - { labels: '{alertname="RangelogAbsent",job="kubernetes-pods",namespace="gone"}', value: 1 }
          - { labels: '{alertname="RangelogUnavailable",job="kubernetes-pods",namespace="stuck"}', value: 1 }

  - name: a cluster that has never answered is critical
    interval: 1m
    input_series:
      - { series: 'up{job="kubernetes-pods",instance="1"}', values: 0x20 }
    promql_expr_test:
      - expr: *critical
        eval_time: 7m
        exp_samples: [{ labels: '{alertname="RangelogAbsent"}', value: 1 }]

  - name: a pod that is replaced at another address raises nothing, and one that stays away is a warning
    interval: 1m
    input_series:
      - { series: 'rangelog_ready{job="kubernetes-pods",instance="old"}', values: 1x4 stale }
      - { series: 'rangelog_ready{job="kubernetes-pods",instance="new"}', values: _x5 1x15 }
      - { series: 'rangelog_dead_nodes{job="kubernetes-pods",instance="new"}', values: _x5 0x4 1x10 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 8m, exp_samples: [] }
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="RangelogNodeDead",severity="warning"}', value: 1 }]

  - name: a range that cannot be cleaned raises nothing through a restart, and then one warning for all nodes
    interval: 1m
    input_series:
      - { series: 'rangelog_ready{job="rangelog",instance="1"}', values: 1x60 }
      - { series: 'rangelog_uncleanable_ranges{job="rangelog",instance="1"}', values: 2x9 0x4 2x45 }
      - { series: 'rangelog_uncleanable_ranges{job="rangelog",instance="2"}', values: 2x9 0x4 2x45 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 40m, exp_samples: [] }
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="RangelogRangesUncleanable",severity="warning"}', value: 1 }]

  - name: short transactions raise nothing, and one that stays open is one warning for its topic, through a failover
    interval: 1m
    input_series:
      - { series: 'rangelog_ready{job="rangelog",instance="1"}', values: 1x30 }
      - { series: 'rangelog_open_transaction_age_seconds{job="rangelog",instance="1",topic="busy"}', values: 2x30 }
      - series: 'rangelog_open_transaction_age_seconds{job="rangelog",instance="1",topic="stuck"}'
        values: 0+60x19 stale
      - series: 'rangelog_open_transaction_age_seconds{job="rangelog",instance="2",topic="stuck"}'
        values: _x20 1200+60x10
    promql_expr_test:
      - { expr: ALERTS, eval_time: 15m, exp_samples: [] }
      - expr: count by (alertname, topic) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{ labels: '{alertname="RangelogTransactionHoldsReaders",topic="stuck"}', value: 1 }]

  - name: a short outage of the object store raises nothing, and a long one is one warning
    interval: 1m
    input_series:
      - { series: 'rangelog_ready{job="rangelog",instance="1"}', values: 1x40 }
      - { series: 'rangelog_tier_failures_total{job="rangelog",instance="1"}', values: 0+6x3 18x15 18+6x20 }
      - { series: 'rangelog_tier_failures_total{job="rangelog",instance="2"}', values: 0x19 0+6x20 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 15m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples: [{ labels: '{alertname="RangelogObjectStoreFails"}', value: 1 }]

  - name: a disk is warned of while it is steady and nearly full, and while it is half empty and filling
    interval: 1m
    input_series:
      - { series: 'rangelog_ready{job="rangelog",instance="steady"}', values: 1x60 }
      - { series: 'rangelog_disk_free_bytes{instance="steady"}', values: 5000x60 }
      - { series: 'rangelog_disk_free_bytes{instance="high"}', values: 1500x60 }
      - { series: 'rangelog_disk_free_bytes{instance="filling"}', values: 6000-10x60 }
      - { series: 'rangelog_disk_size_bytes{instance="steady"}', values: 10000x60 }
      - { series: 'rangelog_disk_size_bytes{instance="high"}', values: 10000x60 }
      - { series: 'rangelog_disk_size_bytes{instance="filling"}', values: 10000x60 }
      - { series: 'rangelog_disk_reserve_bytes{instance="steady"}', values: 100x60 }
      - { series: 'rangelog_disk_reserve_bytes{instance="high"}', values: 100x60 }
      - { series: 'rangelog_disk_reserve_bytes{instance="filling"}', values: 100x60 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="RangelogDiskFilling",instance="high"}', value: 1 }
          - { labels: '{alertname="RangelogDiskFullSoon",instance="filling"}', value: 1 }

  - name: a failover of a mirror's source raises nothing, and a lasting problem is one warning
    interval: 1m
    input_series:
      - { series: 'rangelog_ready{job="rangelog",instance="1"}', values: 1x30 }
      - { series: 'rangelog_mirror_problems{job="rangelog",instance="1",mirror="old"}', values: 3x1 0x8 1x20 }
      - { series: 'rangelog_mirror_problems{job="rangelog",instance="2",mirror="old"}', values: 0x10 1x20 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 15m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{ labels: '{alertname="RangelogMirrorStuck"}', value: 1 }]
