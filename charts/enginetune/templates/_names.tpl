{{- define "enginetune.name" -}}
{{- $name := contains "enginetune" .Release.Name | ternary .Release.Name (printf "%s-enginetune" .Release.Name) -}}
{{- $name | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "enginetune.labels" -}}
app.kubernetes.io/name: enginetune
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "enginetune.selector" -}}
app.kubernetes.io/name: enginetune
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* Takes (list $ DOCKERFILE_TARGET). */}}
{{- define "enginetune.image" -}}
{{- $root := first . -}}
{{ $root.Values.image.registry }}/enginetune-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end -}}

{{/* Empty for a store that needs no keys, as with a cloud's workload identity. */}}
{{- define "enginetune.storeSecret" -}}
{{- if or .Values.store.uri .Values.store.existingSecret -}}
{{ .Values.store.existingSecret }}
{{- else -}}
{{ include "enginetune.name" . }}-store
{{- end -}}
{{- end -}}

{{/* The component whose pod has the gateway: the bundled store, a gateway before an S3 bucket, or none. */}}
{{- define "enginetune.gateway" -}}
{{- with .Values.store -}}
{{- if not .uri -}}
store
{{- else if and (hasPrefix "s3://" .uri) .existingSecret (not .shareKeys) -}}
gateway
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The Secret with the installation's keys, from which those of the tenants are derived. */}}
{{- define "enginetune.gatewaySecret" -}}
{{- if .Values.store.uri -}}
{{ include "enginetune.name" . }}-gateway
{{- else -}}
{{ include "enginetune.storeSecret" . }}
{{- end -}}
{{- end -}}

{{- define "enginetune.storeEndpoint" -}}
http://{{ include "enginetune.name" . }}-{{ include "enginetune.gateway" . }}.{{ .Release.Namespace }}.svc:8333
{{- end -}}

{{/* Without both keys SeaweedFS would serve anyone, so neither is optional. */}}
{{- define "enginetune.storeKeys" -}}
{{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
- name: {{ . }}
  valueFrom:
    secretKeyRef: {name: {{ include "enginetune.gatewaySecret" $ | quote }}, key: {{ . }}}
{{- end }}
{{- end -}}

{{/* The gateway's container, but for its arguments and its mounts. */}}
{{- define "enginetune.gatewayContainer" -}}
name: gateway
image: {{ include "enginetune.image" (list . "operator") | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [python3, -m, enginetune_operator.store, {{ .Values.store.uri | default "s3://enginetune" | quote }}, --port=8333]
env:
  {{- include "enginetune.storeKeys" . | nindent 2 }}
  - name: EARLIER_SECRET_KEYS
    valueFrom:
      secretKeyRef: {name: {{ include "enginetune.gatewaySecret" . | quote }}, key: EARLIER_SECRET_KEYS, optional: true}
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 256Mi}
securityContext: {{- include "enginetune.containerSecurity" . | nindent 2 }}
{{- end -}}
