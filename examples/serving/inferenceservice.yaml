# Serves an exported engine with KServe's Triton runtime. First put the repository where KServe can read it:
#
#   enginetune export triton "$(enginetune catalog resolve all-MiniLM-L6-v2)" models --name minilm
#   aws s3 sync models s3://YOUR-BUCKET/models
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: minilm
spec:
  predictor:
    model:
      modelFormat: {name: triton}
      runtime: kserve-tritonserver
      protocolVersion: v2
      # A release of Triton that has the runtime version which the export names.
      runtimeVersion: YY.MM-py3
      # The repository, which is the folder above minilm/config.pbtxt.
      storageUri: s3://YOUR-BUCKET/models
      # The flags that the export prints, other than --model-repository.
      args: ["--cuda-memory-pool-byte-size=0:67108864"]
      resources:
        limits: {nvidia.com/gpu: 1}
