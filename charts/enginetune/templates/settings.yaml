{{- $pods := dict "all" (deepCopy .Values.tuner.all) }}
{{- if .Values.monitoring.annotations.enabled }}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9090" }}
{{- $_ := set $pods "all" (merge $pods.all (dict "podTemplate" (dict "metadata" (dict "annotations" $scrape)))) }}
{{- end }}
{{- range $group, $target := dict "prepare" "tuner-cpu" "cpu" "tuner-cpu" "cuda" "tuner-gpu" }}
{{- $image := $.Values.tuner.all.image | default (include "enginetune.image" (list $ $target)) }}
{{- $_ := set $pods $group (merge (deepCopy (get $.Values.tuner $group | default dict)) (dict "image" $image)) }}
{{- end }}
{{- $usual := $pods.all.resources | default dict }}
{{- $isUsual := and (eq (dig "requests" "memory" "" $usual | toString) "2Gi") (not (dig "limits" "memory" "" $usual)) }}
{{- if and $isUsual (not $pods.cuda.resources) (not (dig "podTemplate" "spec" "containers" "" $pods.cuda)) }}
{{- $_ := set $pods.cuda "resources" (mergeOverwrite (deepCopy $usual) (dict "requests" (dict "memory" "8Gi"))) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "enginetune.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
data:
  settings.yaml: |
    namespace: {{ quote .Release.Namespace }}
    namespaces: {{ toJson .Values.watchNamespaces }}
    storeUri: {{ .Values.store.uri | default "s3://enginetune" | quote }}
    {{- if and .Values.store.uri .Values.store.existingSecret }}
    storeCredentials: /etc/enginetune/store
    {{- end }}
    {{- if include "enginetune.gateway" . }}
    gateway:
      endpoint: {{ include "enginetune.storeEndpoint" . }}
      secret: {{ include "enginetune.gatewaySecret" . | quote }}
      makesSecret: {{ ne (include "enginetune.gatewaySecret" .) .Values.store.existingSecret }}
      readerSecret: {{ include "enginetune.name" . }}-store-read
    {{- end }}
    namespaceStores: {{ toJson (.Values.store.namespaces | default dict) }}
    storePatienceSeconds: {{ int .Values.tuner.storePatienceSeconds }}
    retries: {{ int .Values.tuner.retries }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    {{- if not (or .Values.tuner.all.image (dig "prepare" "image" "" .Values.tuner)) }}
    exportImage: {{ include "enginetune.image" (list . "tuner-export") | quote }}
    {{- end }}
    learnTraffic: {{ toJson (.Values.learnTraffic | default dict) }}
    userId: {{ include "enginetune.userId" . | default "null" }}
    upgradesAtOnce: {{ int (.Values.tuner.upgradesAtOnce | default 3) }}
    prices: {{ toJson (.Values.prices | default dict) }}
    policy: {{- toYaml .Values.policy | nindent 6 }}
    pods: {{- toYaml $pods | nindent 6 }}
