{{- /* What outlives `helm uninstall`: the volume with the engines, and the keys to it. */}}
{{- if not .Values.store.uri }}
{{- $name := printf "%s-store" (include "enginetune.name" .) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.store.bundled.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.store.bundled.size }}}
{{- if not .Values.store.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
data:
  AWS_ACCESS_KEY_ID: {{ $kept.AWS_ACCESS_KEY_ID | default (randAlphaNum 20 | upper | b64enc) | quote }}
  AWS_SECRET_ACCESS_KEY: {{ $kept.AWS_SECRET_ACCESS_KEY | default (randAlphaNum 40 | b64enc) | quote }}
  AWS_ENDPOINT: {{ include "enginetune.storeEndpoint" . | b64enc | quote }}
  AWS_REGION: {{ b64enc "us-east-1" | quote }}
{{- end }}
{{- end }}
