# Tunes and serves the model that `kubectl apply -k examples/offline` wrote. It needs no GPU and downloads nothing.
apiVersion: enginetune.dev/v1alpha1
kind: TunedModel
metadata: {name: toy}
spec:
  template:
    model: {uri: pvc://toy-model/toy.onnx}
    targets: [{name: cpu, device: cpu}]
    budget: {trials: 8, time: 1m}
  serving: {}
