{{- $component := include "enginetune.gateway" . }}
{{- $name := printf "%s-%s" (include "enginetune.name" .) $component }}
{{- $policy := .Values.store.bundled.networkPolicy }}
{{- with .Values.store }}
{{- if and .uri .existingSecret (not $component) (not .shareKeys) (ne (len $.Values.watchNamespaces) 1) }}
{{- fail "The keys in store.existingSecret would let every namespace read the others' data, since the gateway speaks only S3. Give each team a bucket in store.namespaces, use workload identity, or set store.shareKeys=true if all namespaces trust each other." }}
{{- end }}
{{- end }}
{{- if eq $component "gateway" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
spec:
  replicas: {{ int (.Values.store.gatewayReplicas | default 2) }}
  selector:
    matchLabels: {{- include "enginetune.selector" (list . $component) | nindent 6 }}
  template:
    metadata:
      labels: {{- include "enginetune.selector" (list . $component) | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- include "enginetune.podSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      containers:
        - {{ include "enginetune.gatewayContainer" . | nindent 10 | trim }}
          args: [--credentials=/etc/enginetune/store]
          ports:
            - {name: s3, containerPort: 8333}
          readinessProbe:
            tcpSocket: {port: s3}
            periodSeconds: 2
          volumeMounts:
            - {name: store, mountPath: /etc/enginetune/store, readOnly: true}
      volumes:
        - name: store
          secret: {secretName: {{ quote .Values.store.existingSecret }}}
{{- end }}
{{- if $component }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
spec:
  selector: {{- include "enginetune.selector" (list . $component) | nindent 4 }}
  ports:
    - {name: s3, port: 8333, targetPort: s3}
{{- if $policy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "enginetune.selector" (list . $component) | nindent 6 }}
  # There is no egress rule: the bundled store calls nobody.
  policyTypes: {{ eq $component "store" | ternary "[Ingress, Egress]" "[Ingress]" }}
  ingress:
    # This tells only how much each tenant has stored.
    - ports:
        - {port: metrics}
    - ports:
        - {port: s3}
      from:
        - podSelector:
            matchLabels: {enginetune.dev/store-access: "true"}
          {{- with .Values.watchNamespaces }}
          namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
          {{- else }}
          namespaceSelector: {}
          {{- end }}
        {{- if .Values.watchNamespaces }}
        - podSelector:
            matchLabels: {enginetune.dev/store-access: "true"}
        {{- end }}
        {{- with $policy.extraFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
