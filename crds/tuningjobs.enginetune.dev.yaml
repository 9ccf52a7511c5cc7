# Generated from the models in enginetune.api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tuningjobs.enginetune.dev
spec:
  group: enginetune.dev
  scope: Namespaced
  names:
    kind: TuningJob
    plural: tuningjobs
    singular: tuningjob
    categories:
    - enginetune
    shortNames:
    - tj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Trials
      type: integer
      jsonPath: .status.summary.trials
    - name: Backend
      type: string
      jsonPath: .status.summary.backend
    - name: Precision
      type: string
      jsonPath: .status.summary.precision
    - name: Latency
      type: string
      jsonPath: .status.summary.latency
    - name: Speedup
      type: string
      jsonPath: .status.summary.speedup
    - name: GPU-Seconds
      type: integer
      jsonPath: .status.gpuSeconds
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A request to find the fastest correct way to run an ONNX model.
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
            description: 'The spec of a job: what to tune, for what goal, and on which hardware.'
            properties:
              suspend:
                default: false
                description: Stop the pods and free their devices. Setting it back to false continues the study.
                type: boolean
              ttlSecondsAfterFinished:
                exclusiveMaximum: true
                minimum: 0
                type: integer
                description: Delete the TuningJob this long after it succeeded or failed. Its engines stay.
                maximum: 2147483648
              retry:
                default: 0
                description: Raise this number to try a failed job again. Finished trials and engines are reused.
                exclusiveMaximum: true
                minimum: 0
                type: integer
                maximum: 2147483648
              prepare:
                description: Scheduling settings of the pod that fetches and checks the model. It needs no GPU.
                properties:
                  image:
                    maxLength: 512
                    minLength: 1
                    type: string
                    description: The tuner's image. It decides the versions of the runtimes.
                  imagePullSecrets:
                    items:
                      description: A Secret in the job's namespace with the login for an image registry.
                      properties:
                        name:
                          description: The name of the Secret.
                          maxLength: 253
                          minLength: 1
                          type: string
                      required:
                      - name
                      type: object
                    maxItems: 16
                    type: array
                    description: Logins for the registries of the images.
                  resources:
                    description: The resources of each pod. They replace the cluster's default as a whole.
                    properties:
                      requests:
                        type: object
                        description: What is set aside for the pod, such as cpu and memory.
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                      limits:
                        type: object
                        description: The most that it may use. Name a MIG profile here, such as nvidia.com/mig-1g.10gb, in
                          place of a whole GPU.
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                    type: object
                  nodeSelector:
                    type: object
                    description: Labels that a node must have, such as nvidia.com/gpu.product.
                    additionalProperties:
                      type: string
                  tolerations:
                    items:
                      description: Lets the pods run on nodes with a matching taint.
                      properties:
                        key:
                          type: string
                          description: The key of the taint.
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                          description: Exists matches any value.
                        value:
                          type: string
                          description: The value of the taint.
                        effect:
                          enum:
                          - ''
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The effect of the taint. Any, if absent.
                        tolerationSeconds:
                          type: integer
                          description: How long a NoExecute taint is tolerated.
                      type: object
                    maxItems: 32
                    type: array
                    description: Taints that a node may have.
                  runtimeClassName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The RuntimeClass of the pods, such as nvidia.
                  priorityClassName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The PriorityClass of the pods.
                  serviceAccountName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The ServiceAccount of the pods, for a cloud's workload identity. The cluster's policy must
                      list it.
                  podTemplate:
                    description: Further settings of the pods, within what the cluster's policy allows.
                    properties:
                      metadata:
                        description: Labels and annotations for the pods.
                        properties:
                          labels:
                            type: object
                            description: Added to the labels of each pod.
                            additionalProperties:
                              type: string
                          annotations:
                            type: object
                            description: Added to the annotations of each pod.
                            additionalProperties:
                              type: string
                        type: object
                      spec:
                        type: object
                        description: Part of a pod's spec. The container named tuner is the one that tunes; any other runs
                          as a sidecar.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                type: object
              model:
                description: 'The model to tune: an ONNX file, a Hugging Face checkpoint or a torch.export archive.'
                properties:
                  uri:
                    description: hf://OWNER/REPO/FILE, https://, s3://, gs://, az://, MLflow's models:/NAME@ALIAS, configmap://NAME/FILE
                      or pvc://CLAIM/PATH. Outside a cluster also a path, relative to the job file. External weight files
                      are fetched from beside it.
                    maxLength: 4096
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('^((hf|https?|s3|gs|az|pvc|configmap)://|models:/)[^/]')
                      message: a pod cannot read a path on your machine; give hf://, https://, http://, s3://, gs://, az://,
                        models:/, configmap://NAME/FILE or pvc://CLAIM/PATH
                  name:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                    type: string
                    description: The model's name in the catalog. Engines of one name replace each other. Defaults to the
                      last part of the URI that is no version, date or word such as model.
                  version:
                    maxLength: 63
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.+:]*[A-Za-z0-9])?$
                    type: string
                    description: Names these weights, such as "2026-52". Defaults to a version or a date in the URI.
                  pipeline:
                    description: 'Makes the engine take texts, images or recordings, and give embeddings, scores, labels or
                      text. Defaults to what a checkpoint says of itself, and for an ONNX file to none, which is tensors in
                      and out. One of: embedding, reranking, classification, generation, transcription, none.'
                    type: string
                    pattern: (?i)^(embedding|reranking|classification|generation|transcription|none)$
                  sha256:
                    pattern: ^(sha256:)?[0-9a-fA-F]{64}$
                    type: string
                    description: Refuse the file unless it has this digest.
                  secretRef:
                    description: Credentials for the URI.
                    properties:
                      name:
                        description: The name of the Secret.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                required:
                - uri
                type: object
              inputs:
                description: 'The model''s inputs: samples, the sizes of axes, and fixed values.'
                properties:
                  samples:
                    description: Without samples the data is synthetic, and the result says so.
                    properties:
                      uri:
                        description: Texts in a .txt, .jsonl or .csv file, a folder of images or of recordings, or arrays.
                          Takes the same URIs as the model.
                        maxLength: 4096
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches('^((hf|https?|s3|gs|az|pvc|configmap)://|models:/)[^/]')
                          message: a pod cannot read a path on your machine; give hf://, https://, http://, s3://, gs://,
                            az://, models:/, configmap://NAME/FILE or pvc://CLAIM/PATH
                      secretRef:
                        description: Credentials for the URI. Defaults to the model's.
                        properties:
                          name:
                            description: The name of the Secret.
                            maxLength: 253
                            minLength: 1
                            type: string
                        required:
                        - name
                        type: object
                      columns:
                        items:
                          maxLength: 512
                          type: string
                        maxItems: 2
                        minItems: 1
                        type: array
                        description: The column or key that holds the text, or two for pairs. Needed only where that is not
                          clear.
                    required:
                    - uri
                    type: object
                  preprocessor:
                    description: Defaults to the one beside the model.
                    properties:
                      uri:
                        description: A repository or a folder in Hugging Face's layout. It is read with the model's credentials.
                        maxLength: 4096
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - rule: self.matches('^((hf|https?|s3|gs|az|pvc|configmap)://|models:/)[^/]')
                          message: a pod cannot read a path on your machine; give hf://, https://, http://, s3://, gs://,
                            az://, models:/, configmap://NAME/FILE or pvc://CLAIM/PATH
                    required:
                    - uri
                    type: object
                  dims:
                    default: {}
                    description: A size, or {min, opt, max}, for each dynamic axis other than the batch. Read from the samples
                      if absent.
                    maxProperties: 64
                    type: object
                    additionalProperties:
                      description: The sizes that a dynamic axis takes. One number stands for all three.
                      properties:
                        min:
                          description: The smallest size served. It may be 0, as for a decoder's empty cache.
                          minimum: 0
                          type: integer
                        opt:
                          description: The usual size. Most calls are timed at it, unless the traffic or the samples have
                            other sizes.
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
                      x-kubernetes-preserve-unknown-fields: true
                      minimum: 1
                  values:
                    default: {}
                    description: Fixed values for inputs that are settings, such as a temperature.
                    maxProperties: 64
                    type: object
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                  traffic:
                    items:
                      description: One size of call, and how common it is.
                      properties:
                        rows:
                          maximum: 65536
                          minimum: 1
                          type: integer
                          description: The rows of the call. Defaults to a full batch, of whichever size is tuned.
                        dims:
                          default: {}
                          description: The size of each dynamic axis. One that is left out has its usual size.
                          maxProperties: 64
                          type: object
                          additionalProperties:
                            minimum: 0
                            type: integer
                        share:
                          default: 1
                          description: The share of the calls that have this size, or their number. Only the ratios between
                            the entries count.
                          exclusiveMinimum: true
                          maximum: 1000000000000.0
                          type: number
                          minimum: 0
                      type: object
                    maxItems: 32
                    minItems: 1
                    type: array
                    description: The calls to tune for. Defaults to the samples' own sizes, or else to a spread over dims
                      and batchSizes.
                  state:
                    maxProperties: 512
                    minProperties: 1
                    type: object
                    description: Inputs such as a decoder's cache, each with the output that feeds it in the next call. A
                      * in both names stands for the same text.
                    additionalProperties:
                      type: string
                type: object
                default: {}
              objective:
                description: The goal of the search, and the limits that the winner must keep.
                properties:
                  goal:
                    description: 'latency: the shortest call, over the traffic. throughput: the most samples a second. One
                      of: latency, throughput.'
                    type: string
                    default: latency
                    pattern: (?i)^(latency|throughput)$
                  io:
                    description: 'host: copies to and from the GPU count. device: tensors stay on the GPU. One of: host, device.'
                    type: string
                    default: host
                    pattern: (?i)^(host|device)$
                  maxLatency:
                    maxLength: 32
                    pattern: ^(([0-9]+(\.[0-9]+)?) ?(us|µs|ms|s|m|h) ?)+$
                    type: string
                    description: The longest p99 time of a call, such as 10ms.
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be longer than zero
                  maxMemory:
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]+)?) ?([KMGT]i|[kKMGT])?B?$
                    x-kubernetes-int-or-string: true
                    description: The most memory that the loaded engine may take on its device, such as 4Gi.
                type: object
                default: {}
              accuracy:
                description: The limits on the distance of an engine's outputs from those of the original model in true fp32.
                properties:
                  maxRelativeError:
                    default: 0.01
                    description: The L2 norm of the difference over that of the reference, for the worst output and sample.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  minCosine:
                    maximum: 1
                    minimum: -1
                    type: number
                    description: The lowest cosine similarity, for the worst output and sample.
                  minTop1Agreement:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The share of predictions whose largest value along the last axis is at the same place, for
                      the outputs that are scores of classes.
                  outputs:
                    default: {}
                    description: Limits for single outputs, by name.
                    maxProperties: 256
                    type: object
                    additionalProperties:
                      description: The limits for one output. Each takes the place of the job's own.
                      properties:
                        check:
                          default: true
                          description: False for an output that nobody reads. It is still computed.
                          type: boolean
                        maxRelativeError:
                          exclusiveMinimum: true
                          type: number
                          description: As for the job.
                          minimum: 0
                        minCosine:
                          maximum: 1
                          minimum: -1
                          type: number
                          description: As for the job.
                        minTop1Agreement:
                          maximum: 1
                          minimum: 0
                          type: number
                          description: As for the job, but also for an output that does not look like the scores of classes.
                      type: object
                  task:
                    description: The model's purpose, scored on the samples for both the original and the engine.
                    properties:
                      metric:
                        description: 'Against labels: accuracy, f1 for its mean over the classes, or regression for the mean
                          absolute error. Against the original''s answers: cosine for the mean similarity of embeddings, ranking,
                          retrieval or detection. Generation is scored by the agreement of next tokens, and transcription
                          by wer, the word error rate. One of: accuracy, f1, regression, cosine, ranking, retrieval, detection,
                          agreement, wer, python.'
                        type: string
                        default: accuracy
                        pattern: (?i)^(accuracy|f1|regression|cosine|ranking|retrieval|detection|agreement|wer|python)$
                      output:
                        maxLength: 512
                        type: string
                        description: The output that is scored. Needed only if the model has several that could be.
                      labels:
                        maxLength: 512
                        type: string
                        description: The column, key or array of the samples that holds the labels. Defaults to label, labels,
                          target or class.
                      maxDrop:
                        minimum: 0
                        type: number
                        description: 'How much worse than the original the engine may score: 0.005 is half a point. It takes
                          the place of the default maxRelativeError for that output, if the original clearly beats chance.
                          Without it the score is only reported.'
                      topK:
                        default: 10
                        description: 'For ranking and retrieval: how many of the best are compared.'
                        maximum: 1000
                        minimum: 1
                        type: integer
                      scores:
                        maxLength: 512
                        type: string
                        description: 'For detection: the output with each box''s score, or its logits for each class. By default
                          its fifth value.'
                      boxFormat:
                        default: xyxy
                        description: 'For detection: whether a box is two corners, or a centre and a size.'
                        enum:
                        - xyxy
                        - cxcywh
                        type: string
                      minScore:
                        default: 0.5
                        description: 'For detection: the score from which a box counts.'
                        maximum: 1
                        minimum: 0
                        type: number
                      function:
                        maxLength: 256
                        type: string
                        description: Identifies the callable of the metric python, which only enginetune.tune can give.
                    type: object
                type: object
                default: {}
              search:
                description: The search space. Each list defaults to all that suits the model and the device.
                properties:
                  backends:
                    items:
                      pattern: ^[A-Za-z][A-Za-z0-9_-]{0,62}$
                      type: string
                    maxItems: 8
                    minItems: 1
                    type: array
                    description: The runtimes to try, such as onnxruntime, tensorrt and openvino.
                  precisions:
                    items:
                      description: 'One of: fp32, tf32, fp16, bf16, int8, fp8, int8-weights, int4-weights.'
                      type: string
                      pattern: (?i)^(fp32|tf32|fp16|bf16|int8|fp8|int8-weights|int4-weights)$
                    maxItems: 8
                    minItems: 1
                    type: array
                    description: The precisions to try. Naming int8 or fp8 also allows calibrating them on synthetic data.
                  batchSizes:
                    items:
                      maximum: 65536
                      minimum: 1
                      type: integer
                    maxItems: 32
                    minItems: 1
                    type: array
                    description: Defaults to the most rows in inputs.traffic, or else to 1 for latency and to 1, 8 and 32
                      for throughput.
                  concurrency:
                    items:
                      maximum: 64
                      minimum: 1
                      type: integer
                    maxItems: 16
                    minItems: 1
                    type: array
                    description: Numbers of calls in flight. Defaults to 1 for latency, and to 1, 2 and 4 for throughput.
                  options:
                    default: {}
                    description: For each back end, the values to try for an option. Narrows or extends that back end's own
                      space.
                    type: object
                    additionalProperties:
                      type: object
                      additionalProperties:
                        items:
                          x-kubernetes-preserve-unknown-fields: true
                        minItems: 1
                        type: array
                  seed:
                    default: 0
                    description: Seeds the search and the synthetic data.
                    exclusiveMaximum: true
                    minimum: 0
                    type: integer
                    maximum: 2147483648
                  sampler:
                    description: 'guided, the default, starts from known-good settings and learns from profiles, crashes and
                      build times. tpe and random are Optuna''s own, and start from the baseline alone. One of: guided, tpe,
                      random.'
                    type: string
                    pattern: (?i)^(guided|tpe|random)$
                type: object
                default: {}
              refit:
                description: Makes the engine take new weights after it is built, such as those of a merged LoRA.
                properties:
                  weights:
                    default:
                    - '*'
                    description: Names of the model's weights, or else of the nodes that read them, where * and ? are wildcards.
                      Fewer refittable weights cost less latency.
                    items:
                      maxLength: 512
                      minLength: 1
                      type: string
                    maxItems: 64
                    minItems: 1
                    type: array
                  maxTime:
                    maxLength: 32
                    pattern: ^(([0-9]+(\.[0-9]+)?) ?(us|µs|ms|s|m|h) ?)+$
                    type: string
                    description: The longest that replacing all of them may take, such as 200ms.
                type: object
              budget:
                description: The search of each target ends at the first limit reached, or earlier when the gains have ended.
                properties:
                  trials:
                    default: 60
                    description: The most configurations to try, over all workers.
                    maximum: 100000
                    minimum: 1
                    type: integer
                  time:
                    default: 20m
                    description: The most time for the search and the finals of each target. Fetching and preparing the model
                      come on top.
                    maxLength: 32
                    pattern: ^(([0-9]+(\.[0-9]+)?) ?(us|µs|ms|s|m|h) ?)+$
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('[1-9]')
                      message: must be longer than zero
                type: object
                default: {}
              targets:
                items:
                  description: A kind of hardware. Each target gets an engine of its own.
                  properties:
                    image:
                      maxLength: 512
                      minLength: 1
                      type: string
                      description: The tuner's image. It decides the versions of the runtimes.
                    imagePullSecrets:
                      items:
                        description: A Secret in the job's namespace with the login for an image registry.
                        properties:
                          name:
                            description: The name of the Secret.
                            maxLength: 253
                            minLength: 1
                            type: string
                        required:
                        - name
                        type: object
                      maxItems: 16
                      type: array
                      description: Logins for the registries of the images.
                    resources:
                      description: The resources of each pod. They replace the cluster's default as a whole.
                      properties:
                        requests:
                          type: object
                          description: What is set aside for the pod, such as cpu and memory.
                          additionalProperties:
                            x-kubernetes-preserve-unknown-fields: true
                        limits:
                          type: object
                          description: The most that it may use. Name a MIG profile here, such as nvidia.com/mig-1g.10gb,
                            in place of a whole GPU.
                          additionalProperties:
                            x-kubernetes-preserve-unknown-fields: true
                      type: object
                    nodeSelector:
                      type: object
                      description: Labels that a node must have, such as nvidia.com/gpu.product.
                      additionalProperties:
                        type: string
                    tolerations:
                      items:
                        description: Lets the pods run on nodes with a matching taint.
                        properties:
                          key:
                            type: string
                            description: The key of the taint.
                          operator:
                            enum:
                            - Equal
                            - Exists
                            type: string
                            description: Exists matches any value.
                          value:
                            type: string
                            description: The value of the taint.
                          effect:
                            enum:
                            - ''
                            - NoSchedule
                            - PreferNoSchedule
                            - NoExecute
                            type: string
                            description: The effect of the taint. Any, if absent.
                          tolerationSeconds:
                            type: integer
                            description: How long a NoExecute taint is tolerated.
                        type: object
                      maxItems: 32
                      type: array
                      description: Taints that a node may have.
                    runtimeClassName:
                      maxLength: 253
                      minLength: 1
                      type: string
                      description: The RuntimeClass of the pods, such as nvidia.
                    priorityClassName:
                      maxLength: 253
                      minLength: 1
                      type: string
                      description: The PriorityClass of the pods.
                    serviceAccountName:
                      maxLength: 253
                      minLength: 1
                      type: string
                      description: The ServiceAccount of the pods, for a cloud's workload identity. The cluster's policy must
                        list it.
                    podTemplate:
                      description: Further settings of the pods, within what the cluster's policy allows.
                      properties:
                        metadata:
                          description: Labels and annotations for the pods.
                          properties:
                            labels:
                              type: object
                              description: Added to the labels of each pod.
                              additionalProperties:
                                type: string
                            annotations:
                              type: object
                              description: Added to the annotations of each pod.
                              additionalProperties:
                                type: string
                          type: object
                        spec:
                          type: object
                          description: Part of a pod's spec. The container named tuner is the one that tunes; any other runs
                            as a sidecar.
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                    name:
                      description: Names the target in the status and in the engine's name.
                      maxLength: 32
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    device:
                      description: 'cuda requests one nvidia.com/gpu for each worker; cpu requests none. One of: cuda, cpu.'
                      type: string
                      default: cuda
                      pattern: (?i)^(cuda|cpu)$
                    workers:
                      default: 1
                      description: The number of pods that share the search.
                      maximum: 64
                      minimum: 1
                      type: integer
                  required:
                  - name
                  type: object
                maxItems: 8
                minItems: 1
                type: array
                description: Defaults to one GPU in a cluster, and to the best device present on a single machine.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
              storage:
                description: An object store for the study and the engines, in place of the cluster's default.
                properties:
                  uri:
                    description: s3://, gs:// or az://, with a bucket and an optional prefix.
                    maxLength: 4096
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - rule: self.matches('^(s3|gs|az)://[^/]')
                      message: give s3://, gs:// or az:// and a bucket
                  secretRef:
                    description: Credentials and endpoint for the URI.
                    properties:
                      name:
                        description: The name of the Secret.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                required:
                - uri
                type: object
              rerun:
                default: 0
                description: A job that is identical to a finished one gets that job's engine. Raise this to tune once more
                  from scratch.
                exclusiveMaximum: true
                minimum: 0
                type: integer
                maximum: 2147483648
              promotion:
                description: 'auto: an engine that passes the regression check becomes current. manual: it is published and
                  checked, and waits for `enginetune catalog promote`. One of: auto, manual.'
                type: string
                default: auto
                pattern: (?i)^(auto|manual)$
            required:
            - model
            type: object
          status:
            description: 'The status of a job: how far it is, and what it found.'
            properties:
              phase:
                description: 'Pending, Preparing, Tuning, Suspended, Succeeded or Failed. One of: Pending, Preparing, Tuning,
                  Suspended, Succeeded, Failed.'
                type: string
                pattern: (?i)^(Pending|Preparing|Tuning|Suspended|Succeeded|Failed)$
              observedGeneration:
                type: integer
                description: The generation of the spec that this status is about.
              conditions:
                description: Ready, Reconciling and Stalled. Also Regressed, once an engine has met the regression check.
                items:
                  description: One aspect of a job's state, as kstatus and `kubectl wait` read it.
                  properties:
                    type:
                      description: Ready, Reconciling, Stalled or Regressed.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause and the fix, in a sentence.
                      type: string
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation of the spec that it is about.
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              model:
                description: The findings of preparing the model.
                properties:
                  digest:
                    description: The digest of the ONNX file and its external weight files.
                    type: string
                  name:
                    type: string
                    description: The model's name in the catalog. It is model.name, or else taken from the URI.
                  version:
                    type: string
                    description: The model's version. It is model.version, or else a version or a date in the URI.
                  inputsDigest:
                    type: string
                    description: A digest of the shapes and the values that the model is tuned on.
                  data:
                    enum:
                    - samples
                    - synthetic
                    type: string
                    description: samples if the job gave real inputs, else synthetic.
                  notes:
                    description: What was found or changed on the way.
                    items:
                      type: string
                    type: array
                  stored:
                    description: The engines of one model's weights that had all their files in the store, at one moment.
                    properties:
                      time:
                        description: When the store was listed.
                        type: string
                      whole:
                        description: The first characters of each such engine's digest.
                        items:
                          type: string
                        type: array
                    required:
                    - time
                    type: object
                required:
                - digest
                type: object
              targets:
                description: One entry for each target.
                items:
                  description: The progress and the result of one target.
                  properties:
                    name:
                      description: The name of the target.
                      type: string
                    phase:
                      description: 'How far this target is. One of: Pending, Preparing, Tuning, Suspended, Succeeded, Failed.'
                      type: string
                      pattern: (?i)^(Pending|Preparing|Tuning|Suspended|Succeeded|Failed)$
                    reason:
                      type: string
                      description: Why it failed or waits, in one word.
                    message:
                      type: string
                      description: The cause and the fix, in a sentence.
                    trials:
                      description: Finished trials, by outcome.
                      properties:
                        completed:
                          description: Measured, and within every limit.
                          type: integer
                        rejected:
                          description: Outside a limit on accuracy, latency or memory.
                          type: integer
                        failed:
                          description: Could not be built or run.
                          type: integer
                      type: object
                    bestSoFar:
                      description: The best trial so far. The finals have not confirmed it.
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
                          description: The runtime.
                          type: string
                        precision:
                          description: The precision that was built.
                          type: string
                      required:
                      - batchSize
                      - latencyMs
                      - throughput
                      - backend
                      - precision
                      type: object
                    baseline:
                      description: The untuned model on the same device, at the winner's batch size and concurrency.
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
                    best:
                      description: The engine that a target published.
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
                          description: Nodes kept in higher precision to meet the accuracy limits. A status lists the first
                            few only.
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
                          description: Over the untuned model, on the same traffic, batch size and concurrency. Absent if
                            that could not run.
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
                          description: What the untuned model ran on. Absent for ONNX Runtime, which it is on every GPU that
                            it has code for.
                        accuracy:
                          description: Absent for an engine that was refitted with weights alone, which no original was there
                            to check.
                          properties:
                            relativeError:
                              type: number
                              description: The L2 norm of the difference over that of the reference. Absent if every output
                                differs from run to run.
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
                              description: True if no sample had a tuned size, so that only cropped or repeated copies were
                                checked.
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
                                  description: How many samples. For a published engine, the search and the calibration saw
                                    none of them.
                                  type: integer
                                original:
                                  description: 'The original''s score: 1 for a metric of agreement with it, and an error for
                                    regression and wer.'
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
                                  description: The score of answers that ignore the inputs, such as the commonest label for
                                    every sample.
                                lead:
                                  type: number
                                  description: How much better than chance the original scores, at the lower end of its 95%
                                    confidence interval.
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
                          description: 'The cost of a refittable engine: the time of a refit, and the speed that it gives
                            up.'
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
                          description: The calls that it answers. Absent for an engine of 0.2.0 or earlier, which serves just
                            its `shapes`.
                          properties:
                            sizes:
                              description: Every dynamic axis other than a batch of independent rows, of which a call may
                                have any number.
                              type: object
                              additionalProperties:
                                description: The sizes that an engine answers on one axis.
                                properties:
                                  min:
                                    description: The smallest size.
                                    type: integer
                                  max:
                                    type: integer
                                    description: The largest size. Absent if neither the job nor the model is known to have
                                      a limit.
                                  tunedMin:
                                    description: The smallest size that a tuned program takes. The original model answers
                                      smaller ones.
                                    type: integer
                                  tunedMax:
                                    type: integer
                                    description: The largest such size. Absent if there is none, as the tuned graph is the
                                      original itself.
                                required:
                                - min
                                - tunedMin
                                type: object
                            values:
                              description: The inputs on whose range the tuned program depends.
                              type: object
                              additionalProperties:
                                description: The values of one input for which a tuned program was checked. The original model
                                  answers other rows.
                                properties:
                                  min:
                                    type: number
                                    description: The lowest value. Absent if no lower one made a difference.
                                  max:
                                    type: number
                                    description: The highest value. Absent if no higher one made a difference.
                                  onlyFinite:
                                    description: False if NaN and infinity are inside the range too, since the samples have
                                      them.
                                    type: boolean
                                  spread:
                                    type: number
                                    description: The largest root mean square of a row's distances from `centre`. Present
                                      where static scales clip beyond it.
                                  centre:
                                    type: number
                                    description: The value around which `spread` is measured.
                                  isFar:
                                    type: boolean
                                    description: True if no wrong answer was found, and the bounds are only where the check
                                      ended, far beyond the samples.
                                type: object
                            ownRows:
                              description: The inputs that may have another number of rows than the rest, each with the name
                                of that axis. The original model answers such calls.
                              type: object
                              additionalProperties:
                                type: string
                          type: object
                        pipeline:
                          description: 'What it does with texts or images. Absent if it takes tensors only. One of: embedding,
                            reranking, classification, generation, transcription, none.'
                          type: string
                          pattern: (?i)^(embedding|reranking|classification|generation|transcription|none)$
                        engine:
                          description: The engine's name in the catalog.
                          type: string
                        uri:
                          description: The folder that holds it. enginetune.load takes it.
                          type: string
                        digest:
                          description: The digest of its engine.json.
                          type: string
                      required:
                      - batchSize
                      - latencyMs
                      - throughput
                      - backend
                      - precision
                      - peakMemoryBytes
                      - engine
                      - uri
                      - digest
                      type: object
                    comparison:
                      description: The regression check of an engine against the one that was current when it was tuned.
                      properties:
                        against:
                          description: The name of that engine.
                          type: string
                        method:
                          description: 'side-by-side: timed in turns. recorded: the figures of each from its own tuning. none:
                            not comparable.'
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
                                description: min, opt, max, or traffic for the job's own mix of sizes. Those of a decoder's
                                  encoder begin with encoder.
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
                                description: The lower end of the speed-up's 95% confidence interval. Recorded figures have
                                  none.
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
                          description: 'What is worse besides the speed: other inputs or outputs, fewer sizes, a degenerate
                            output, the task.'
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
                                description: The L2 norm of the difference over that of the earlier output, for the worst
                                  input. Absent if their shapes or their values that are not finite differ.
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
                              description: How many samples. For a published engine, the search and the calibration saw none
                                of them.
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
                              description: The score of answers that ignore the inputs, such as the commonest label for every
                                sample.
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
                    held:
                      description: 'Why the engine did not become current, if it did not and has not regressed: manual, pinned,
                        inconclusive, not-compared, unchecked, superseded, rolled-back, not-admitted, unknown or state-lost.
                        One of: manual, pinned, inconclusive, not-compared, unchecked, superseded, rolled-back, not-admitted,
                        unknown, state-lost.'
                      type: string
                      pattern: (?i)^(manual|pinned|inconclusive|not-compared|unchecked|superseded|rolled-back|not-admitted|unknown|state-lost)$
                    reusedFrom:
                      type: string
                      description: The identical job that had published the engine, if nothing was tuned.
                    advice:
                      items:
                        type: string
                      type: array
                      description: What a longer budget or a looser limit would buy, and how far the engine is from what the
                        device can do.
                    notes:
                      description: What was left out of the search and why, and other things worth knowing.
                      items:
                        type: string
                      type: array
                    run:
                      type: string
                      description: A digest of the part of the spec that this entry is about. In a cluster, the target's pods
                        have it as a label.
                  required:
                  - name
                  type: object
                type: array
              summary:
                description: 'The columns of `kubectl get`: the trials of all targets, and the figures of the first that has
                  any.'
                properties:
                  trials:
                    description: Finished trials.
                    type: integer
                  backend:
                    type: string
                    description: The runtime of the winner, or of the best trial so far.
                  precision:
                    type: string
                    description: The precision of the same configuration.
                  latency:
                    type: string
                    description: The median time of a call in the same configuration.
                  speedup:
                    type: string
                    description: The winner's gain over the baseline.
                type: object
              prepare:
                description: The state of the pod that fetches and checks the model, in a cluster.
                properties:
                  phase:
                    description: 'The phase of the pod. One of: Pending, Preparing, Tuning, Suspended, Succeeded, Failed.'
                    type: string
                    pattern: (?i)^(Pending|Preparing|Tuning|Suspended|Succeeded|Failed)$
                  reason:
                    type: string
                    description: Why it failed or waits, in one word.
                  message:
                    type: string
                    description: The cause and the fix, in a sentence.
                  run:
                    description: A digest of the spec that this entry is about. The pod has it as a label.
                    type: string
                required:
                - phase
                - run
                type: object
              completionTime:
                type: string
                description: The time at which the job succeeded or failed in a cluster.
              gpuSeconds:
                type: integer
                description: The time for which the job's pods have held GPUs, summed over the GPUs and over all changes of
                  the spec.
              meteredUntil:
                type: string
                description: The time up to which gpuSeconds counts.
            type: object
            default:
              observedGeneration: 0
    subresources:
      status: {}
