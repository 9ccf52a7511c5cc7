{{- if not .Values.store.uri }}
{{- $name := printf "%s-store" (include "enginetune.name" .) }}
{{- $store := .Values.store.bundled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginetune.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "enginetune.selector" (list . "store") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "enginetune.selector" (list . "store") | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: seaweedfs
        {{- if .Values.monitoring.annotations.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # SeaweedFS closes its volumes in a moment, but then waits for writes that can no longer succeed.
      terminationGracePeriodSeconds: 10
      securityContext: {{- include "enginetune.podSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson $store.nodeSelector }}
      tolerations: {{ toJson $store.tolerations }}
      containers:
        - name: seaweedfs
          image: {{ quote $store.image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [weed, -logtostderr, server]
          args:
            - -dir=/data
            # Of all its ports only that of S3 checks credentials, so all stay inside the pod, behind the gateway.
            - -ip=127.0.0.1
            - -s3
            - -s3.ip.bind=127.0.0.1
            - -s3.port=8334
            - -s3.iam=false
            - -s3.port.iceberg=0
            # Its default. Left out, the parts reconnect at the start, which can leave a thread spinning for ever.
            - -master.port.grpc=19333
            - -master.telemetry=false
            - -master.electionTimeout=1s
            - -master.volumeSizeLimitMB=1024
            - -volume.max=0
            - -volume.preStopSeconds=0
          env:
            {{- include "enginetune.storeKeys" . | nindent 12 }}
            # A bucket takes seven volumes at once otherwise, and a small disk has no room for them.
            - {name: WEED_MASTER_VOLUME_GROWTH_COPY_1, value: "1"}
          startupProbe:
            httpGet: {path: /status, port: 8333}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /status, port: 8333}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $store.resources }}
          securityContext: {{- include "enginetune.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
        - {{ include "enginetune.gatewayContainer" . | nindent 10 | trim }}
          args:
            - --bundled=http://127.0.0.1:8334
            - --folder=/data
            - --size={{ $store.size }}
            - --quota={{ $store.quota | default "40%" }}
            {{- range $namespace, $quota := $store.namespaceQuotas }}
            - {{ printf "--namespace-quota=%s=%s" $namespace $quota | quote }}
            {{- end }}
          ports:
            - {name: s3, containerPort: 8333}
            - {name: metrics, containerPort: 9090}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ $name }}}
        - name: tmp
          emptyDir: {}
{{- end }}
