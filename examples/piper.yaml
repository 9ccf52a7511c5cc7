# Speech synthesis: the phonemes are a dynamic axis, and the length of the audio depends on their values.
apiVersion: enginetune.dev/v1alpha1
kind: TuningJob
metadata:
  name: piper
spec:
  model:
    uri: hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
  inputs:
    dims:
      phonemes: {min: 8, opt: 32, max: 96}
    values:
      # Noise, length, and noise in the durations. Engines are compared with that noise fixed.
      scales: [0.667, 1, 0.8]
  budget:
    trials: 8
    time: 3m
