# Generated from the models in enginetune.api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: engines.enginetune.dev
spec:
  group: enginetune.dev
  scope: Cluster
  names:
    kind: Engine
    plural: engines
    singular: engine
    categories:
    - enginetune
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Current
      type: string
      jsonPath: .metadata.labels.enginetune\.dev/current
    - name: Model
      type: string
      jsonPath: .spec.model.name
    - name: Device
      type: string
      jsonPath: .spec.device.name
    - name: Backend
      type: string
      jsonPath: .spec.backend
    - name: Version
      type: string
      jsonPath: .spec.runtimeVersion
    - name: Precision
      type: string
      jsonPath: .spec.precision
    - name: Batch
      type: integer
      jsonPath: .spec.batchSize
    - name: P50-ms
      type: number
      jsonPath: .spec.latencyMs.p50
    - name: Speedup
      type: number
      jsonPath: .spec.speedup.value
    - name: Cost/M
      type: string
      jsonPath: .metadata.labels.enginetune\.dev/cost-per-million
    - name: Pinned
      type: string
      jsonPath: .metadata.labels.enginetune\.dev/pinned
      priority: 1
    - name: Model-Version
      type: string
      jsonPath: .spec.model.version
      priority: 1
    - name: Check
      type: string
      jsonPath: .spec.comparison.result
      priority: 1
    - name: Held
      type: string
      jsonPath: .metadata.labels.enginetune\.dev/held
      priority: 1
    - name: Regressed
      type: string
      jsonPath: .metadata.labels.enginetune\.dev/regressed
      priority: 1
    - name: Target
      type: string
      jsonPath: .spec.source.target
      priority: 1
    - name: Throughput
      type: number
      jsonPath: .spec.throughput
      priority: 1
    - name: Namespace
      type: string
      jsonPath: .spec.source.namespace
      priority: 1
    - name: Job
      type: string
      jsonPath: .spec.source.job
      priority: 1
    - name: URI
      type: string
      jsonPath: .spec.uri
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A tuned engine in the cluster's catalog.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: A tuned engine in the cluster's catalog.
            properties:
              batchSize:
                description: Samples in a call.
                type: integer
              concurrency:
                description: Calls in flight.
                type: integer
              latencyMs:
                description: The time of a call at the usual shape. Host copies count unless objective.io is device.
                properties:
                  p50:
                    description: The median.
                    type: number
                  p99:
                    description: The 99th percentile.
                    type: number
                required:
                - p50
                - p99
                type: object
              throughput:
                description: Samples a second.
                type: number
              backend:
                pattern: ^[A-Za-z][A-Za-z0-9_-]{0,62}$
                type: string
                description: The runtime.
              precision:
                description: 'The precision that was really built. One of: fp32, tf32, fp16, bf16, int8, fp8, int8-weights,
                  int4-weights.'
                type: string
                pattern: (?i)^(fp32|tf32|fp16|bf16|int8|fp8|int8-weights|int4-weights)$
              options:
                description: The options that differ from the back end's defaults.
                type: object
                additionalProperties:
                  type: string
              keptNodes:
                description: Nodes kept in higher precision to meet the accuracy limits. A status lists the first few only.
                items:
                  type: string
                type: array
              keptNodeCount:
                description: How many such nodes there are.
                type: integer
              hostLatencyMs:
                description: 'On a GPU: the time of a call with pinned copies from and to the host.'
                properties:
                  p50:
                    description: The median.
                    type: number
                  p99:
                    description: The 99th percentile.
                    type: number
                required:
                - p50
                - p99
                type: object
              deviceLatencyMs:
                description: 'On a GPU: the time of a call whose tensors stay there. A model with a state has none.'
                properties:
                  p50:
                    description: The median.
                    type: number
                  p99:
                    description: The 99th percentile.
                    type: number
                required:
                - p50
                - p99
                type: object
              shapeLatencyMs:
                description: The time of a call at the min, opt and max shapes.
                type: object
                additionalProperties:
                  description: The time of one call, in milliseconds.
                  properties:
                    p50:
                      description: The median.
                      type: number
                    p99:
                      description: The 99th percentile.
                      type: number
                  required:
                  - p50
                  - p99
                  type: object
              peakMemoryBytes:
                description: What loading and running the engine added to the memory in use on its device.
                type: integer
              speedup:
                description: Over the untuned model, on the same traffic, batch size and concurrency. Absent if that could
                  not run.
                properties:
                  value:
                    description: The estimate.
                    type: number
                  low:
                    description: The lower end of its 95% confidence interval.
                    type: number
                  high:
                    description: The upper end of that interval.
                    type: number
                required:
                - value
                - low
                - high
                type: object
              baselineBackend:
                pattern: ^[A-Za-z][A-Za-z0-9_-]{0,62}$
                type: string
                description: What the untuned model ran on. Absent for ONNX Runtime, which it is on every GPU that it has
                  code for.
              accuracy:
                description: Absent for an engine that was refitted with weights alone, which no original was there to check.
                properties:
                  relativeError:
                    type: number
                    description: The L2 norm of the difference over that of the reference. Absent if every output differs
                      from run to run.
                  cosine:
                    type: number
                    description: The lowest cosine similarity.
                  top1Agreement:
                    type: number
                    description: The share of predictions that agree on the largest value along the last axis.
                  data:
                    description: samples if the job gave real inputs, else synthetic.
                    enum:
                    - samples
                    - synthetic
                    type: string
                  resized:
                    type: boolean
                    description: True if no sample had a tuned size, so that only cropped or repeated copies were checked.
                  task:
                    description: The score of the job's task, for the original and for the engine on the same samples.
                    properties:
                      metric:
                        description: What was scored, such as accuracy.
                        type: string
                      output:
                        description: The output that was scored.
                        type: string
                      samples:
                        description: How many samples. For a published engine, the search and the calibration saw none of
                          them.
                        type: integer
                      original:
                        description: 'The original''s score: 1 for a metric of agreement with it, and an error for regression
                          and wer.'
                        type: number
                      value:
                        description: The engine's score.
                        type: number
                      drop:
                        description: How much worse the engine is. It is negative if the engine did better.
                        type: number
                      low:
                        description: The lower end of the drop's 95% confidence interval.
                        type: number
                      high:
                        description: The upper end of that interval.
                        type: number
                      chance:
                        type: number
                        description: The score of answers that ignore the inputs, such as the commonest label for every sample.
                      lead:
                        type: number
                        description: How much better than chance the original scores, at the lower end of its 95% confidence
                          interval.
                    required:
                    - metric
                    - output
                    - samples
                    - original
                    - value
                    - drop
                    - low
                    - high
                    type: object
                required:
                - data
                type: object
              refit:
                description: 'The cost of a refittable engine: the time of a refit, and the speed that it gives up.'
                properties:
                  weights:
                    description: How many weights can be replaced.
                    type: integer
                  timeMs:
                    description: The time to replace them all, from the device's own memory.
                    type: number
                  slowdown:
                    description: How many times faster the same configuration is when it is built for fixed weights.
                    properties:
                      value:
                        description: The estimate.
                        type: number
                      low:
                        description: The lower end of its 95% confidence interval.
                        type: number
                      high:
                        description: The upper end of that interval.
                        type: number
                    required:
                    - value
                    - low
                    - high
                    type: object
                required:
                - weights
                - timeMs
                type: object
              serves:
                description: The calls that it answers. Absent for an engine of 0.2.0 or earlier, which serves just its `shapes`.
                properties:
                  sizes:
                    description: Every dynamic axis other than a batch of independent rows, of which a call may have any number.
                    type: object
                    additionalProperties:
                      description: The sizes that an engine answers on one axis.
                      properties:
                        min:
                          description: The smallest size.
                          type: integer
                        max:
                          type: integer
                          description: The largest size. Absent if neither the job nor the model is known to have a limit.
                        tunedMin:
                          description: The smallest size that a tuned program takes. The original model answers smaller ones.
                          type: integer
                        tunedMax:
                          type: integer
                          description: The largest such size. Absent if there is none, as the tuned graph is the original
                            itself.
                      required:
                      - min
                      - tunedMin
                      type: object
                  values:
                    description: The inputs on whose range the tuned program depends.
                    type: object
                    additionalProperties:
                      description: The values of one input for which a tuned program was checked. The original model answers
                        other rows.
                      properties:
                        min:
                          type: number
                          description: The lowest value. Absent if no lower one made a difference.
                        max:
                          type: number
                          description: The highest value. Absent if no higher one made a difference.
                        onlyFinite:
                          description: False if NaN and infinity are inside the range too, since the samples have them.
                          type: boolean
                        spread:
                          type: number
                          description: The largest root mean square of a row's distances from `centre`. Present where static
                            scales clip beyond it.
                        centre:
                          type: number
                          description: The value around which `spread` is measured.
                        isFar:
                          type: boolean
                          description: True if no wrong answer was found, and the bounds are only where the check ended, far
                            beyond the samples.
                      type: object
                  ownRows:
                    description: The inputs that may have another number of rows than the rest, each with the name of that
                      axis. The original model answers such calls.
                    type: object
                    additionalProperties:
                      type: string
                type: object
              pipeline:
                description: 'What it does with texts or images. Absent if it takes tensors only. One of: embedding, reranking,
                  classification, generation, transcription, none.'
                type: string
                pattern: (?i)^(embedding|reranking|classification|generation|transcription|none)$
              source:
                description: The job that made an engine.
                properties:
                  namespace:
                    description: The namespace of the TuningJob.
                    type: string
                  job:
                    description: Its name.
                    type: string
                  target:
                    description: The name of the target.
                    type: string
                required:
                - namespace
                - job
                - target
                type: object
              model:
                description: The original model.
                properties:
                  name:
                    description: 'Its identity in the catalog: the job''s model.name, or else taken from its URI.'
                    type: string
                  version:
                    type: string
                    description: The job's model.version, or else a version or a date in its URI.
                  digest:
                    description: Covers the ONNX file and its external weight files.
                    type: string
                required:
                - name
                - digest
                type: object
              device:
                description: A kind of device. Timings from devices that differ here are never mixed.
                properties:
                  kind:
                    description: 'cuda or cpu. One of: cuda, cpu.'
                    type: string
                    pattern: (?i)^(cuda|cpu)$
                  name:
                    description: The product name, such as NVIDIA H100 80GB HBM3.
                    type: string
                  computeCapability:
                    type: string
                    description: The compute capability of a GPU, such as 9.0.
                  cores:
                    type: integer
                    description: The number of cores that the tuner could use on a CPU.
                required:
                - kind
                - name
                type: object
              cpuFlags:
                items:
                  type: string
                type: array
                description: 'The instruction sets that it relies on: all of the CPU''s for native code, and else those for
                  sums of int8.'
              runtimeVersion:
                description: The exact version of the back end that it was tuned with.
                type: string
              goal:
                description: 'What it was tuned for. One of: latency, throughput.'
                type: string
                pattern: (?i)^(latency|throughput)$
              io:
                description: 'Whether its figures include copies to and from a GPU. One of: host, device.'
                type: string
                pattern: (?i)^(host|device)$
              shapes:
                description: The range that was timed, for each dynamic axis other than the batch.
                type: object
                additionalProperties:
                  description: The sizes that a dynamic axis takes. One number stands for all three.
                  properties:
                    min:
                      description: The smallest size served. It may be 0, as for a decoder's empty cache.
                      minimum: 0
                      type: integer
                    opt:
                      description: The usual size. Most calls are timed at it, unless the traffic or the samples have other
                        sizes.
                      minimum: 1
                      type: integer
                    max:
                      description: The largest size served.
                      minimum: 1
                      type: integer
                  required:
                  - min
                  - opt
                  - max
                  type: object
              baseline:
                description: The untuned model on the same device. Absent if it could not run there.
                properties:
                  batchSize:
                    description: Samples in a call.
                    type: integer
                  concurrency:
                    description: Calls in flight.
                    type: integer
                  latencyMs:
                    description: The time of a call at the usual shape. Host copies count unless objective.io is device.
                    properties:
                      p50:
                        description: The median.
                        type: number
                      p99:
                        description: The 99th percentile.
                        type: number
                    required:
                    - p50
                    - p99
                    type: object
                  throughput:
                    description: Samples a second.
                    type: number
                required:
                - batchSize
                - latencyMs
                - throughput
                type: object
              constantOutputs:
                items:
                  type: string
                type: array
                description: The outputs that were the same for every input tried. Absent if nobody has looked.
              comparison:
                description: The regression check of an engine against the one that was current when it was tuned.
                properties:
                  against:
                    description: The name of that engine.
                    type: string
                  method:
                    description: 'side-by-side: timed in turns. recorded: the figures of each from its own tuning. none: not
                      comparable.'
                    enum:
                    - side-by-side
                    - recorded
                    - none
                    type: string
                  why:
                    type: string
                    description: Why they were not timed side by side.
                  goal:
                    description: 'What was compared. One of: latency, throughput.'
                    type: string
                    pattern: (?i)^(latency|throughput)$
                  shapes:
                    description: One entry for each shape that both serve.
                    items:
                      description: The times of two engines at one shape.
                      properties:
                        shape:
                          description: min, opt, max, or traffic for the job's own mix of sizes. Those of a decoder's encoder
                            begin with encoder.
                          type: string
                        beforeMs:
                          description: The earlier engine's median time of a call, or its time for a sample when throughput
                            is compared.
                          type: number
                        afterMs:
                          description: The same for the later engine.
                          type: number
                        speedup:
                          description: How many times faster the later engine is.
                          type: number
                        low:
                          type: number
                          description: The lower end of the speed-up's 95% confidence interval. Recorded figures have none.
                        high:
                          type: number
                          description: The upper end of that interval.
                      required:
                      - shape
                      - beforeMs
                      - afterMs
                      - speedup
                      type: object
                    type: array
                  regressed:
                    description: Whether the result is regressed.
                    type: boolean
                  result:
                    description: 'passed, regressed, inconclusive or not-compared. One of: passed, inconclusive, not-compared,
                      regressed.'
                    type: string
                    pattern: (?i)^(passed|inconclusive|not-compared|regressed)$
                  problems:
                    description: 'What is worse besides the speed: other inputs or outputs, fewer sizes, a degenerate output,
                      the task.'
                    items:
                      type: string
                    type: array
                  outputs:
                    description: The outputs that differ most. New weights may change them freely.
                    items:
                      description: The difference between two engines in one output, on the same inputs.
                      properties:
                        name:
                          description: The name of the output.
                          type: string
                        relativeDifference:
                          type: number
                          description: The L2 norm of the difference over that of the earlier output, for the worst input.
                            Absent if their shapes or their values that are not finite differ.
                        top1Agreement:
                          type: number
                          description: 'For the scores of classes: the share of equal predictions.'
                      required:
                      - name
                      type: object
                    type: array
                  task:
                    description: Both engines on the job's labelled samples. The earlier one stands as the original.
                    properties:
                      metric:
                        description: What was scored, such as accuracy.
                        type: string
                      output:
                        description: The output that was scored.
                        type: string
                      samples:
                        description: How many samples. For a published engine, the search and the calibration saw none of
                          them.
                        type: integer
                      original:
                        description: 'The original''s score: 1 for a metric of agreement with it, and an error for regression
                          and wer.'
                        type: number
                      value:
                        description: The engine's score.
                        type: number
                      drop:
                        description: How much worse the engine is. It is negative if the engine did better.
                        type: number
                      low:
                        description: The lower end of the drop's 95% confidence interval.
                        type: number
                      high:
                        description: The upper end of that interval.
                        type: number
                      chance:
                        type: number
                        description: The score of answers that ignore the inputs, such as the commonest label for every sample.
                      lead:
                        type: number
                        description: How much better than chance the original scores, at the lower end of its 95% confidence
                          interval.
                    required:
                    - metric
                    - output
                    - samples
                    - original
                    - value
                    - drop
                    - low
                    - high
                    type: object
                required:
                - against
                - method
                - goal
                type: object
              uri:
                description: The folder that holds the engine. enginetune.load takes it.
                type: string
              digest:
                description: The digest of engine.json, which in turn holds the digest of every other file.
                type: string
              interface:
                type: string
                description: Stands for the names, types and fixed sizes of its inputs and outputs.
            required:
            - batchSize
            - latencyMs
            - throughput
            - backend
            - precision
            - peakMemoryBytes
            - source
            - model
            - device
            - runtimeVersion
            - goal
            - io
            - uri
            - digest
            type: object
            x-kubernetes-validations:
            - rule: self == oldSelf
              message: an Engine records what was measured and cannot change; tune again instead
