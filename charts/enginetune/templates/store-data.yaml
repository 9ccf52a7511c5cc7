{{- /* It outlives `helm uninstall`, as do the keys and the table of tenants, which the operator makes. */}}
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
{{- end }}
