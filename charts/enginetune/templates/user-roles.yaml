{{- $name := printf "%s-%s" (include "enginetune.name" .) .Release.Namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels:
    {{- include "enginetune.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: {{ quote .Values.rbac.aggregate }}
rules:
  - apiGroups: [enginetune.dev]
    resources: [tuningjobs, tunedmodels, engines]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-edit
  labels:
    {{- include "enginetune.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: {{ quote .Values.rbac.aggregate }}
rules:
  - apiGroups: [enginetune.dev]
    resources: [tuningjobs, tunedmodels]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - {apiGroups: [enginetune.dev], resources: [tunedmodels/scale], verbs: [get, update, patch]}
---
# For `enginetune catalog promote`, `import`, `delete` and `prune`. It covers all namespaces, so no user has it by default.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-curate
  labels: {{- include "enginetune.labels" . | nindent 4 }}
rules:
  - apiGroups: [enginetune.dev]
    resources: [engines]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [enginetune.dev]
    resources: [tuningjobs, tunedmodels]
    verbs: [list]  # to tell which studies are abandoned, and how many engines to keep
  # These two tell which tenant a namespace is.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [enginetune-tenants], verbs: [list]}
{{- with .Values.rbac.catalogReaders }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-catalog
  labels: {{- include "enginetune.labels" $ | nindent 4 }}
rules:
  - apiGroups: [enginetune.dev]
    resources: [engines]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-catalog
  labels: {{- include "enginetune.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-catalog}
subjects: {{ toJson . }}
{{- end }}
