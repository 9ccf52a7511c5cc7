# A plain Prometheus rule file. docs/monitoring.md says what to do when one fires.
groups:
  - name: enginetune
    rules:
      - alert: EnginetuneJobStalled
        expr: max by (namespace, tuning_job) (enginetune_job_stalled) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.tuning_job }} waits for somebody to act."
          description: "`kubectl -n {{ $labels.namespace }} describe tuningjob {{ $labels.tuning_job }}` names the cause and the fix."

      - alert: EnginetuneJobQueued
        expr: max by (namespace, tuning_job) (enginetune_job_status{reason=~"Queued|QuotaExceeded|Unschedulable"})
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.tuning_job }} has waited two hours for a node or a quota."
          description: "`kubectl -n {{ $labels.namespace }} describe tuningjob {{ $labels.tuning_job }}` says what it waits for."

      # Each finished trial starts the hour again.
      - alert: EnginetuneJobNotProgressing
        expr: |
          max by (namespace, tuning_job) (changes(enginetune_job_trials[5m])) == 0
          and on (namespace, tuning_job) enginetune_job_status{phase="Tuning", reason="Tuning"}
        for: 55m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.tuning_job }} has finished no trial for an hour."
          description: "Its pods hold their devices meanwhile. Their logs say what they are doing."

      - alert: EnginetuneJobFailed
        expr: time() - max by (namespace, tuning_job) (enginetune_job_completion_timestamp_seconds{phase="Failed"}) < 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.tuning_job }} has failed."
          description: "`kubectl -n {{ $labels.namespace }} describe tuningjob {{ $labels.tuning_job }}` names the cause and the fix."

      - alert: EnginetuneModelStalled
        expr: max by (namespace, tuned_model) (enginetune_model_stalled) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "What the TunedModel {{ $labels.namespace }}/{{ $labels.tuned_model }} asks for does not serve."
          description: "`kubectl -n {{ $labels.namespace }} describe tunedmodel {{ $labels.tuned_model }}` names the cause and the fix."

      - alert: EnginetuneModelUnavailable
        expr: |
          max by (namespace, tuned_model) (enginetune_model_servers{state="ready"}) == 0
          and max by (namespace, tuned_model) (enginetune_model_servers{state="all"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No server of {{ $labels.namespace }}/{{ $labels.tuned_model }} takes requests."
          description: "`kubectl -n {{ $labels.namespace }} describe tunedmodel {{ $labels.tuned_model }}` names the cause and the fix."

      - alert: EnginetuneRegression
        expr: time() - max by (namespace, model, target) (enginetune_engine_regression_timestamp_seconds) < 86400
        labels: {severity: warning}
        annotations:
          summary: "A new engine for {{ $labels.model }} on {{ $labels.target }} is worse than the current one."
          description: "It was held back. `kubectl get engines -l enginetune.dev/regressed=true` lists it."

      - alert: EnginetuneEngineUnchecked
        expr: |
          time() - max by (namespace, model, target) (enginetune_engine_unchecked_timestamp_seconds) < 86400
          or max by (namespace, model, target) (enginetune_engine_state_unknown)
        labels: {severity: info}
        annotations:
          summary: "An engine for {{ $labels.model }} on {{ $labels.target }} waits for somebody to decide."
          description: "No check vouches for it, or its state is unknown. `enginetune catalog list --cluster` shows which."

      - alert: EnginetuneStoreErrors
        expr: |
          max by (namespace, tuning_job) (
            increase(enginetune_worker_store_errors_total[2m]) > 0
            or enginetune_job_status{reason="StoreUnreachable", phase!="Failed"}
          )
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.tuning_job }} cannot reach its store."
          description: "Its pods wait and hold their devices. Check the store, its volume and its NetworkPolicy."

      - alert: EnginetuneStoreFilling
        expr: max(enginetune_store_used_bytes / enginetune_store_size_bytes) > 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The bundled store is {{ $value | humanizePercentage }} full."
          description: "Jobs fail with StoreFull at 100%. Run `enginetune catalog prune`, or enlarge its volume."

      - alert: EnginetuneTenantFilling
        expr: max by (tenant) (enginetune_store_tenant_used_bytes / enginetune_store_tenant_quota_bytes) > 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has used {{ $value | humanizePercentage }} of its quota in the bundled store."
          description: "Its jobs fail with StoreFull at 100%. Prune its namespace, or raise store.bundled.namespaceQuotas."

      - alert: EnginetuneOperatorDown
        expr: absent(enginetune_operator_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The enginetune operator is down, or is not scraped."
          description: "Running pods go on, but no job starts and no engine enters the catalog."

      # The liveness probe restarts the operator first. This fires if that does not help.
      - alert: EnginetuneWatchStale
        expr: |
          max by (resource) (max_over_time(enginetune_watch_up[2m])) == 0
          or time() - max(max_over_time(enginetune_list_timestamp_seconds[2m])) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The enginetune operator does not hear from the API server."
          description: "Statuses and metrics are out of date. Its log shows the requests that fail."

      - alert: EnginetuneReconcileErrors
        expr: sum(rate(enginetune_reconcile_errors_total{cause!="conflict"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The enginetune operator keeps failing to update a job."
          description: "Its log names the job and the error."
