# The encoder of a speech recognition model. It declares its axes as dynamic, but runs at one size only.
apiVersion: enginetune.dev/v1alpha1
kind: TuningJob
metadata:
  name: whisper-encoder
spec:
  model:
    uri: hf://Xenova/whisper-tiny/onnx/encoder_model.onnx
  inputs:
    dims:
      feature_size: 80
      encoder_sequence_length: 3000
  budget:
    trials: 8
    time: 4m
