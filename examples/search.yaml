# An ONNX file of hidden states, tuned for latency on real sentences. It needs no PyTorch.
apiVersion: enginetune.dev/v1alpha1
kind: TuningJob
metadata:
  name: search
spec:
  model:
    uri: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    name: minilm-onnx
  inputs:
    samples: {uri: sentences.txt}
    dims:
      sequence_length: {min: 1, opt: 12, max: 64}
  accuracy:
    # Of each sentence's five nearest neighbours, 85% have to stay the same.
    task: {metric: retrieval, topK: 5, maxDrop: 0.15}
  budget:
    time: 60s
