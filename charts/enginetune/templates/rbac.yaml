{{- define "enginetune.namespacedRules" -}}
- apiGroups: [enginetune.dev]
  resources: [tuningjobs]
  verbs: [get, list, watch, create, patch, delete]  # for TunedModels, and for ttlSecondsAfterFinished
- apiGroups: [enginetune.dev]
  resources: [tunedmodels]
  verbs: [get, list, watch]
- apiGroups: [enginetune.dev]  # finalizers: to be named as an owner
  resources: [tuningjobs/status, tuningjobs/finalizers, tunedmodels/status, tunedmodels/finalizers]
  verbs: [update]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [list, watch, create, delete]
- apiGroups: [""]
  resources: [pods]
  # delete: a failed pod that an injected sidecar keeps alive. patch: a server whose kubelet is to refresh its plan
  verbs: [list, watch, patch, delete]
- apiGroups: [apps]  # this and the next two: for spec.serving
  resources: [deployments]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [configmaps, services]
  verbs: [get, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, create, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch, create]  # list, watch: only an Event says why a Job's pod was refused
{{- if include "enginetune.storeSecret" . }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]  # the default store's keys, beside each job and server; the operator can read no user's Secret
{{- end }}
{{- if include "enginetune.gateway" . }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "enginetune.name" . }}-store-read]
  verbs: [patch]  # after a rotation or an adoption
{{- end }}
{{- end }}

{{- $name := printf "%s-operator" (include "enginetune.name" .) }}
{{- $clusterName := printf "%s-%s" $name .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $clusterName }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
rules:
  - apiGroups: [enginetune.dev]
    resources: [engines]
    verbs: [list, watch, create, patch]  # patch: the labels that say which is current; the CRD keeps the spec as it is
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]  # their labels say which GPU types there are
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]  # a tenant is a namespace's uid
  {{- if not .Values.watchNamespaces }}
  {{- include "enginetune.namespacedRules" . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $clusterName }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterName }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
# At its first start the operator makes the installation's keys and the table of tenants, so that no render differs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-own
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [enginetune-tenants], verbs: [get, patch]}
  {{- if include "enginetune.gateway" . }}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ include "enginetune.gatewaySecret" . | quote }}], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-own
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-own}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- range .Values.watchNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
  labels: {{- include "enginetune.labels" $ | nindent 4 }}
rules: {{- include "enginetune.namespacedRules" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
  labels: {{- include "enginetune.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
