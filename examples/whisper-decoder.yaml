# One step of a decoder with a cache: four dynamic axes besides the batch, and an If node around the whole graph.
apiVersion: enginetune.dev/v1alpha1
kind: TuningJob
metadata:
  name: whisper-decoder
spec:
  model:
    uri: hf://Xenova/whisper-tiny/onnx/decoder_model_merged.onnx
  inputs:
    dims:
      decoder_sequence_length: 1
      past_decoder_sequence_length: {min: 1, opt: 32, max: 128}
      encoder_sequence_length / 2: 1500
      encoder_sequence_length_out: 1500
    values:
      use_cache_branch: true
  budget:
    trials: 8
    time: 3m
