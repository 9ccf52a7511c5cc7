# For `promtool test rules`. Each alert has a case in which it fires, and a near miss in which it must not.
rule_files: [../../../charts/enginetune/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a job that stays stalled, across a restart of the operator
    interval: 1m
    input_series:
      - {series: 'enginetune_job_stalled{namespace="a", tuning_job="stuck", pod="old"}', values: 1x5 stale}
      - {series: 'enginetune_job_stalled{namespace="a", tuning_job="stuck", pod="new"}', values: _x5 1x20}
      - {series: 'enginetune_job_stalled{namespace="a", tuning_job="mended"}', values: 1x7 0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: EnginetuneJobStalled}
      - eval_time: 11m
        alertname: EnginetuneJobStalled
        exp_alerts:
          - exp_labels: {namespace: a, tuning_job: stuck, severity: warning}
            exp_annotations:
              summary: a/stuck waits for somebody to act.
              description: "`kubectl -n a describe tuningjob stuck` names the cause and the fix."

  - name: a long wait is not a lack of progress
    interval: 1m
    input_series:
      - {series: 'enginetune_job_status{namespace="a", tuning_job="waits", phase="Tuning", reason="Unschedulable"}', values: 1x130}
      - {series: 'enginetune_job_trials{namespace="a", tuning_job="waits", outcome="completed"}', values: 0x130}
      - {series: 'enginetune_job_status{namespace="a", tuning_job="hangs", phase="Tuning", reason="Tuning"}', values: 1x130}
      - {series: 'enginetune_job_trials{namespace="a", tuning_job="hangs", outcome="completed"}', values: 0+1x10 10x120}
      - {series: 'enginetune_job_status{namespace="a", tuning_job="slow", phase="Tuning", reason="Tuning"}', values: 1x130}
      - {series: 'enginetune_job_trials{namespace="a", tuning_job="slow", outcome="completed"}', values: 0x44 1x44 2x44}
      - {series: 'enginetune_job_trials{namespace="a", tuning_job="slow", outcome="failed"}', values: 0x130}
    promql_expr_test:
      - {expr: 'ALERTS{alertname=~".*Job.*", alertstate="firing"}', eval_time: 65m}
      - expr: count by (alertname, tuning_job) (ALERTS{alertname=~".*Job.*", alertstate="firing"})
        eval_time: 125m
        exp_samples:
          - {labels: '{alertname="EnginetuneJobQueued", tuning_job="waits"}', value: 1}
          - {labels: '{alertname="EnginetuneJobNotProgressing", tuning_job="hangs"}', value: 1}

  - name: a failure fires for an hour, and an engine that is held back for a day
    interval: 5m
    input_series:
      - {series: 'enginetune_job_completion_timestamp_seconds{namespace="a", tuning_job="bad", phase="Failed"}', values: 0x300}
      - {series: 'enginetune_job_completion_timestamp_seconds{namespace="a", tuning_job="good", phase="Succeeded"}', values: 0x300}
      - {series: 'enginetune_engine_regression_timestamp_seconds{namespace="a", model="bert", target="h100"}', values: 0x300}
      - {series: 'enginetune_engine_unchecked_timestamp_seconds{namespace="a", model="vit", target="h100"}', values: 0x300}
    promql_expr_test:
      - expr: count by (alertname, tuning_job, model) (ALERTS{namespace="a", alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="EnginetuneJobFailed", tuning_job="bad"}', value: 1}
          - {labels: '{alertname="EnginetuneRegression", model="bert"}', value: 1}
          - {labels: '{alertname="EnginetuneEngineUnchecked", model="vit"}', value: 1}
      - expr: count by (alertname) (ALERTS{namespace="a"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="EnginetuneRegression"}', value: 1}
          - {labels: '{alertname="EnginetuneEngineUnchecked"}', value: 1}
      - {expr: 'ALERTS{namespace="a"}', eval_time: 1450m}

  - name: an unknown state alerts for as long as it lasts
    interval: 1h
    input_series:
      - {series: 'enginetune_engine_state_unknown{namespace="a", model="vit", target="l4"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{namespace="a"})
        eval_time: 30h
        exp_samples: [{labels: '{alertname="EnginetuneEngineUnchecked"}', value: 1}]

  - name: store errors, seen by a pod or by the operator, but not a blip
    interval: 1m
    input_series:
      - {series: 'enginetune_worker_store_errors_total{namespace="a", tuning_job="pod"}', values: 0+10x10}
      - {series: 'enginetune_worker_store_errors_total{namespace="a", tuning_job="blip"}', values: 0 0 0 2x7}
      - {series: 'enginetune_job_status{namespace="a", tuning_job="status", phase="Tuning", reason="StoreUnreachable"}', values: 1x10}
      - {series: 'enginetune_job_status{namespace="a", tuning_job="over", phase="Failed", reason="StoreUnreachable"}', values: 1x10}
    promql_expr_test:
      - expr: count by (tuning_job) (max_over_time(ALERTS{alertname="EnginetuneStoreErrors", alertstate="firing"}[10m]))
        eval_time: 10m
        exp_samples: [{labels: '{tuning_job="pod"}', value: 1}, {labels: '{tuning_job="status"}', value: 1}]

  - name: a store that fills up, and is then pruned
    interval: 1m
    input_series:
      - {series: enginetune_store_used_bytes, values: 50x10 90x30 20x10}
      - {series: enginetune_store_size_bytes, values: 100x52}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="EnginetuneStoreFilling", alertstate="firing"}', eval_time: 20m}
      - expr: count by (alertname) (ALERTS{alertname="EnginetuneStoreFilling", alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="EnginetuneStoreFilling"}', value: 1}]
      - {expr: 'ALERTS{alertname="EnginetuneStoreFilling"}', eval_time: 45m}

  - name: one tenant nears its quota, and is then pruned
    interval: 1m
    input_series:
      - {series: 'enginetune_store_tenant_used_bytes{tenant="a"}', values: 50x10 90x30 20x10}
      - {series: 'enginetune_store_tenant_used_bytes{tenant="b"}', values: 90x52}
      - {series: 'enginetune_store_tenant_quota_bytes{tenant="a"}', values: 100x52}
      - {series: 'enginetune_store_tenant_quota_bytes{tenant="b"}', values: 200x52}
    promql_expr_test:
      - expr: count by (tenant) (ALERTS{alertname="EnginetuneTenantFilling", alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{tenant="a"}', value: 1}]
      - {expr: 'ALERTS{alertname="EnginetuneTenantFilling"}', eval_time: 45m}

  - name: the operator restarts, and later goes for good
    interval: 1m
    input_series:
      - {series: enginetune_operator_info, values: 1x5 stale _x2 1x10 stale}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 20m}
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 27m
        exp_samples: [{labels: '{alertname="EnginetuneOperatorDown", severity="critical"}', value: 1}]

  - name: a watch that stays down, and later a list that keeps failing
    interval: 1m
    input_series:
      - {series: 'enginetune_watch_up{resource="pods"}', values: 0x10 1x30}
      - {series: 'enginetune_watch_up{resource="jobs"}', values: 1x4 0x2 1x35}
      - {series: enginetune_list_timestamp_seconds, values: 0+60x20 1200x20}
    promql_expr_test:
      - expr: count by (resource) (ALERTS{alertname="EnginetuneWatchStale", alertstate="firing"})
        eval_time: 9m
        exp_samples: [{labels: '{resource="pods"}', value: 1}]
      - {expr: 'ALERTS{alertname="EnginetuneWatchStale"}', eval_time: 20m}
      - expr: count(ALERTS{alertname="EnginetuneWatchStale", alertstate="firing"})
        eval_time: 35m
        exp_samples: [{labels: '{}', value: 1}]

  - name: conflicts are normal, and other errors are not
    interval: 1m
    input_series:
      - {series: 'enginetune_reconcile_errors_total{cause="conflict"}', values: 0+5x50}
      - {series: 'enginetune_reconcile_errors_total{cause="internal"}', values: 0x25 2+2x25}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="EnginetuneReconcileErrors"}', eval_time: 25m}
      - expr: count(ALERTS{alertname="EnginetuneReconcileErrors", alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{}', value: 1}]

  - name: a release that is held back, and servers that do not start
    interval: 1m
    input_series:
      - {series: 'enginetune_model_stalled{namespace="a", tuned_model="held"}', values: 1x20}
      - {series: 'enginetune_model_stalled{namespace="a", tuned_model="accepted"}', values: 1x7 0x20}
      - {series: 'enginetune_model_servers{namespace="a", tuned_model="down", state="all"}', values: 2x20}
      - {series: 'enginetune_model_servers{namespace="a", tuned_model="down", state="ready"}', values: 0x20}
      - {series: 'enginetune_model_servers{namespace="a", tuned_model="off", state="all"}', values: 0x20}
      - {series: 'enginetune_model_servers{namespace="a", tuned_model="off", state="ready"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, tuned_model) (ALERTS{namespace="a", alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="EnginetuneModelStalled", tuned_model="held"}', value: 1}
          - {labels: '{alertname="EnginetuneModelUnavailable", tuned_model="down"}', value: 1}
