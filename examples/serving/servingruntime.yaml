# Makes `enginetune serve` a runtime of KServe, and serves one engine with it. First put the engine where KServe can
# read it, on an image with a shell:
#
#   enginetune catalog push all-MiniLM-L6-v2 oci://YOUR-REGISTRY/minilm:cpu --base oci://docker.io/busybox:stable
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: enginetune
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: enginetune, version: "1", autoSelect: true}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: localhost/enginetune-tuner-cpu:0.2.0
      # KServe puts storageUri at /mnt/models, and fills in the name of the InferenceService.
      args: [serve, /mnt/models, "--name={{.Name}}", --host=0.0.0.0, --http-port=8080, --grpc-port=9000]
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: tmp, emptyDir: {}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: minilm
spec:
  predictor:
    model:
      modelFormat: {name: enginetune}
      runtime: enginetune
      protocolVersion: v2
      # Or an s3:// folder that holds engine.json.
      storageUri: oci://YOUR-REGISTRY/minilm:cpu
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: minilm-grpc
spec:
  predictor:
    model:
      modelFormat: {name: enginetune}
      runtime: enginetune
      protocolVersion: grpc-v2
      storageUri: oci://YOUR-REGISTRY/minilm:cpu
      # KServe routes to one port, by default 8080.
      ports:
        - {name: h2c, containerPort: 9000, protocol: TCP}
