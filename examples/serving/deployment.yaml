# Serves one engine of a TuningJob, in that job's namespace. A TunedModel's spec.serving does this and more by itself.
# Set ENGINE_URI to the job's status.targets[0].best.uri. For a GPU, use tuner-gpu with nvidia.com/gpu: 1.
apiVersion: apps/v1
kind: Deployment
metadata: {name: minilm}
spec:
  selector:
    matchLabels: {app: minilm}
  template:
    metadata:
      labels:
        app: minilm
        enginetune.dev/store-access: "true"  # the bundled store admits only pods with this label
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35  # the delay, then up to 25 s of draining
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: localhost/enginetune-tuner-cpu:0.2.0
          args: [serve, ENGINE_URI, --name=minilm, --host=0.0.0.0, --shutdown-delay=5s]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          envFrom:
            - secretRef: {name: enginetune-store-read}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          # The ports open once the engine is downloaded, loaded and warm. This allows ten minutes.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 10
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}  # holds the engine
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: minilm, labels: {app: minilm}}
spec:
  selector: {app: minilm}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
