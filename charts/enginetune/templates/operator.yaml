{{- $name := include "enginetune.name" . }}
{{- $storeSecret := and .Values.store.uri .Values.store.existingSecret }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
spec:
  # The operator keeps no state, and tuning goes on while it restarts, so one replica is enough.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "enginetune.selector" (list . "operator") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "enginetune.selector" (list . "operator") | nindent 8 }}
      annotations:
        enginetune.dev/settings-checksum: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum }}
        {{- if .Values.monitoring.annotations.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
        {{- end }}
        {{- with .Values.operator.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}-operator
      enableServiceLinks: false
      securityContext: {{- include "enginetune.podSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      {{- with .Values.operator.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "enginetune.image" (list . "operator") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [/etc/enginetune/settings/settings.yaml]
          env:
            # kopf names itself after this, or else after a user that the image need not have.
            - name: POD_ID
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: http, containerPort: 8080}
          # /healthz answers 200 only while every watch is open and no reconciliation hangs.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.operator.resources }}
          securityContext: {{- include "enginetune.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/enginetune/settings, readOnly: true}
            {{- if $storeSecret }}
            - {name: store, mountPath: /etc/enginetune/store, readOnly: true}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ $name }}}
        {{- if $storeSecret }}
        - name: store
          secret: {secretName: {{ quote $storeSecret }}}
        {{- end }}
