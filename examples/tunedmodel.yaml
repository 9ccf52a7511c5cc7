apiVersion: enginetune.dev/v1alpha1
kind: TunedModel
metadata: {name: minilm}
spec:
  template:
    model: {uri: hf://sentence-transformers/all-MiniLM-L6-v2}
    inputs: {samples: {uri: configmap://texts/sentences.txt}}
    targets: [{name: cpu, device: cpu}]  # without this line, each GPU type
    budget: {time: 3m}
  serving: {learnTraffic: true}
