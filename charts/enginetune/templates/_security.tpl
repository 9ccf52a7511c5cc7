{{/* Empty where the cluster picks one: OpenShift refuses any id outside the range of a pod's namespace. */}}
{{- define "enginetune.userId" -}}
{{- $id := .Values.userId | default "auto" -}}
{{- if not (kindIs "string" $id) -}}
{{ int64 $id }}
{{- else if and (eq $id "auto") (not (.Capabilities.APIVersions.Has "security.openshift.io/v1")) -}}
65532
{{- end -}}
{{- end -}}

{{/* Together these meet the restricted Pod Security level. */}}
{{- define "enginetune.podSecurity" -}}
runAsNonRoot: true
{{- with include "enginetune.userId" . }}
runAsUser: {{ . }}
runAsGroup: {{ . }}
fsGroup: {{ . }}
{{- end }}
fsGroupChangePolicy: OnRootMismatch
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "enginetune.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}
