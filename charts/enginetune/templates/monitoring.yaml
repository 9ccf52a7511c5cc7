{{- $name := include "enginetune.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- define "enginetune.monitoringMetadata" -}}
name: {{ include "enginetune.name" . }}
namespace: {{ .Release.Namespace }}
labels: {{- merge (include "enginetune.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "enginetune.labels" . | nindent 4 }}
    app.kubernetes.io/component: operator
spec:
  clusterIP: None
  # An operator whose watch is stale is not ready, and that is when its metrics matter most.
  publishNotReadyAddresses: true
  selector: {{- include "enginetune.selector" (list . "operator") | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "enginetune.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "enginetune.selector" (list . "operator") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitoring.serviceMonitor.interval }}
      # The label `namespace` is then the job's, and not the operator's.
      honorLabels: true
{{- if not .Values.store.uri }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-store
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (include "enginetune.labels" . | fromYaml) $monitoring.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "enginetune.selector" (list . "store") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.serviceMonitor.interval }}
{{- end }}
{{- end }}
{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "enginetune.monitoringMetadata" . | nindent 2 }}
spec:
  namespaceSelector: {{ empty .Values.watchNamespaces | ternary (dict "any" true) (dict "matchNames" .Values.watchNamespaces) | toJson }}
  selector:
    matchExpressions:
      - {key: enginetune.dev/job-uid, operator: Exists}
  # A job can name its own image, so a pod is trusted neither with its namespace nor with the number of its series.
  sampleLimit: 500
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.podMonitor.interval }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-servers
  namespace: {{ .Release.Namespace }}
  labels: {{- merge (include "enginetune.labels" . | fromYaml) $monitoring.labels | toYaml | nindent 4 }}
spec:
  namespaceSelector: {{ empty .Values.watchNamespaces | ternary (dict "any" true) (dict "matchNames" .Values.watchNamespaces) | toJson }}
  selector:
    matchExpressions:
      - {key: enginetune.dev/server, operator: Exists}
  sampleLimit: 500
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitoring.podMonitor.interval }}
{{- end }}
{{- if $monitoring.alerts.enabled }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $rules := list }}
{{- range $group.rules }}
{{- if not (has .alert $monitoring.alerts.disabled) }}
{{- $_ := merge .labels $monitoring.alerts.labels }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "enginetune.monitoringMetadata" . | nindent 2 }}
spec:
  groups:
    - name: {{ $group.name }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ $monitoring.dashboard.namespace | default .Release.Namespace | quote }}
  labels: {{- merge (include "enginetune.labels" . | fromYaml) $monitoring.dashboard.labels | toYaml | nindent 4 }}
  annotations: {{ toJson $monitoring.dashboard.annotations }}
data:
  enginetune.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
