{{- $name := printf "%s-upkeep" (include "enginetune.name" .) }}
{{- $clusterName := printf "%s-%s" $name .Release.Namespace }}
{{- $store := .Values.store.uri | default "s3://enginetune" }}
{{- $tasks := dict }}
{{- with .Values.retention }}
{{- if and .enabled (or (not $.Values.store.uri) .pruneStoreUri) }}
{{- $args := list "retain" $store (printf "--keep=%d" (int .keep)) (printf "--idle=%s" .idle) }}
{{- $args = append $args (ternary "--first-release" "--no-first-release" .firstRelease) }}
{{- $_ := set $tasks "retention" (dict "schedule" .schedule "args" $args) }}
{{- end }}
{{- end }}
{{- with .Values.push }}
{{- if .uri }}
{{- $args := list "mirror" $store .uri (and .base (printf "--base=%s" .base)) | compact }}
{{- $plain := and .plainHttp (trimPrefix "oci://" .uri | splitList "/" | first) }}
{{- $_ := set $tasks "push" (dict "schedule" .schedule "args" $args "login" .existingSecret "plain" $plain) }}
{{- end }}
{{- end }}
{{- if or $tasks (.Values.retention | default dict).enabled }}
# The chart's test uses it too, for its workload identity.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.upkeep.serviceAccountAnnotations }}
{{- end }}
{{- if $tasks }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $clusterName }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "enginetune.name" . }}-{{ .Release.Namespace }}-curate
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
{{- range $role, $task := $tasks }}
{{- $args := prepend $task.args "pod" }}
{{- range $.Values.watchNamespaces }}{{ $args = append $args (printf "--namespace=%s" .) }}{{ end }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "enginetune.name" $ | trunc 42 | trimSuffix "-" }}-{{ $role }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "enginetune.labels" $ | nindent 4 }}
spec:
  schedule: {{ quote $task.schedule }}
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 1
      activeDeadlineSeconds: 7200
      template:
        metadata:
          labels:
            {{- include "enginetune.selector" (list $ $role) | nindent 12 }}
            enginetune.dev/store-access: "true"
        spec:
          restartPolicy: Never
          serviceAccountName: {{ $name }}
          enableServiceLinks: false
          securityContext: {{- include "enginetune.podSecurity" $ | nindent 12 }}
          imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
          nodeSelector: {{ toJson $.Values.operator.nodeSelector }}
          tolerations: {{ toJson $.Values.operator.tolerations }}
          containers:
            - name: {{ $role }}
              image: {{ include "enginetune.image" (list $ "tuner-cpu") | quote }}
              imagePullPolicy: {{ $.Values.image.pullPolicy }}
              args: {{ toJson $args }}
              env:
                - {name: DOCKER_CONFIG, value: /etc/enginetune/login}
                - {name: ENGINETUNE_PLAIN_HTTP, value: {{ $task.plain | default "" | quote }}}
              {{- with include "enginetune.storeSecret" $ }}
              envFrom:
                - {prefix: ENGINETUNE_STORE_, secretRef: {name: {{ quote . }}}}
              {{- end }}
              resources: {{ toJson $.Values.upkeep.resources }}
              securityContext: {{- include "enginetune.containerSecurity" $ | nindent 16 }}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
                {{- if $task.login }}
                - {name: login, mountPath: /etc/enginetune/login, readOnly: true}
                {{- end }}
          volumes:
            - {name: tmp, emptyDir: {}}
            {{- with $task.login }}
            - name: login
              secret:
                secretName: {{ quote . }}
                items: [{key: .dockerconfigjson, path: config.json}]
            {{- end }}
{{- end }}
