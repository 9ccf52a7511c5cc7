# Generated from the models in enginetune.api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tunedmodels.enginetune.dev
spec:
  group: enginetune.dev
  scope: Namespaced
  names:
    kind: TunedModel
    plural: tunedmodels
    singular: tunedmodel
    categories:
    - enginetune
    shortNames:
    - tm
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Version
      type: string
      jsonPath: .status.targets[0].version
    - name: Pinned
      type: string
      jsonPath: .spec.pinnedVersion
    - name: URL
      type: string
      jsonPath: .status.url
    - name: Servers
      type: integer
      jsonPath: .status.readyReplicas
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
        description: 'Keeps a model tuned: it is to a TuningJob what a Deployment is to a Pod.'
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
            description: 'Keeps a model tuned: it is to a TuningJob what a Deployment is to a Pod.'
            properties:
              template:
                description: The spec of its jobs. Without targets, there is one for each GPU type and MIG profile among the
                  nodes. model.name defaults to the name of the TunedModel.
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
                        description: The ServiceAccount of the pods, for a cloud's workload identity. The cluster's policy
                          must list it.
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
                            description: Part of a pod's spec. The container named tuner is the one that tunes; any other
                              runs as a sidecar.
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
                          message: a pod cannot read a path on your machine; give hf://, https://, http://, s3://, gs://,
                            az://, models:/, configmap://NAME/FILE or pvc://CLAIM/PATH
                      name:
                        maxLength: 63
                        pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                        type: string
                        description: The model's name in the catalog. Engines of one name replace each other. Defaults to
                          the last part of the URI that is no version, date or word such as model.
                      version:
                        maxLength: 63
                        pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.+:]*[A-Za-z0-9])?$
                        type: string
                        description: Names these weights, such as "2026-52". Defaults to a version or a date in the URI.
                      pipeline:
                        description: 'Makes the engine take texts, images or recordings, and give embeddings, scores, labels
                          or text. Defaults to what a checkpoint says of itself, and for an ONNX file to none, which is tensors
                          in and out. One of: embedding, reranking, classification, generation, transcription, none.'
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
                            description: The column or key that holds the text, or two for pairs. Needed only where that is
                              not clear.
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
                        description: A size, or {min, opt, max}, for each dynamic axis other than the batch. Read from the
                          samples if absent.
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
                        description: Inputs such as a decoder's cache, each with the output that feeds it in the next call.
                          A * in both names stands for the same text.
                        additionalProperties:
                          type: string
                    type: object
                    default: {}
                  objective:
                    description: The goal of the search, and the limits that the winner must keep.
                    properties:
                      goal:
                        description: 'latency: the shortest call, over the traffic. throughput: the most samples a second.
                          One of: latency, throughput.'
                        type: string
                        default: latency
                        pattern: (?i)^(latency|throughput)$
                      io:
                        description: 'host: copies to and from the GPU count. device: tensors stay on the GPU. One of: host,
                          device.'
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
                    description: The limits on the distance of an engine's outputs from those of the original model in true
                      fp32.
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
                        description: The share of predictions whose largest value along the last axis is at the same place,
                          for the outputs that are scores of classes.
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
                            description: 'Against labels: accuracy, f1 for its mean over the classes, or regression for the
                              mean absolute error. Against the original''s answers: cosine for the mean similarity of embeddings,
                              ranking, retrieval or detection. Generation is scored by the agreement of next tokens, and transcription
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
                            description: The column, key or array of the samples that holds the labels. Defaults to label,
                              labels, target or class.
                          maxDrop:
                            minimum: 0
                            type: number
                            description: 'How much worse than the original the engine may score: 0.005 is half a point. It
                              takes the place of the default maxRelativeError for that output, if the original clearly beats
                              chance. Without it the score is only reported.'
                          topK:
                            default: 10
                            description: 'For ranking and retrieval: how many of the best are compared.'
                            maximum: 1000
                            minimum: 1
                            type: integer
                          scores:
                            maxLength: 512
                            type: string
                            description: 'For detection: the output with each box''s score, or its logits for each class.
                              By default its fifth value.'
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
                        description: Defaults to the most rows in inputs.traffic, or else to 1 for latency and to 1, 8 and
                          32 for throughput.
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
                        description: For each back end, the values to try for an option. Narrows or extends that back end's
                          own space.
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
                        description: 'guided, the default, starts from known-good settings and learns from profiles, crashes
                          and build times. tpe and random are Optuna''s own, and start from the baseline alone. One of: guided,
                          tpe, random.'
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
                        description: Names of the model's weights, or else of the nodes that read them, where * and ? are
                          wildcards. Fewer refittable weights cost less latency.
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
                    description: The search of each target ends at the first limit reached, or earlier when the gains have
                      ended.
                    properties:
                      trials:
                        default: 60
                        description: The most configurations to try, over all workers.
                        maximum: 100000
                        minimum: 1
                        type: integer
                      time:
                        default: 20m
                        description: The most time for the search and the finals of each target. Fetching and preparing the
                          model come on top.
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
                          description: The ServiceAccount of the pods, for a cloud's workload identity. The cluster's policy
                            must list it.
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
                              description: Part of a pod's spec. The container named tuner is the one that tunes; any other
                                runs as a sidecar.
                              x-kubernetes-preserve-unknown-fields: true
                          type: object
                        name:
                          description: Names the target in the status and in the engine's name.
                          maxLength: 32
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        device:
                          description: 'cuda requests one nvidia.com/gpu for each worker; cpu requests none. One of: cuda,
                            cpu.'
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
                    description: A job that is identical to a finished one gets that job's engine. Raise this to tune once
                      more from scratch.
                    exclusiveMaximum: true
                    minimum: 0
                    type: integer
                    maximum: 2147483648
                  promotion:
                    description: 'auto: an engine that passes the regression check becomes current. manual: it is published
                      and checked, and waits for `enginetune catalog promote`. One of: auto, manual.'
                    type: string
                    default: auto
                    pattern: (?i)^(auto|manual)$
                required:
                - model
                type: object
              nodeSelector:
                default: {}
                description: Labels that a node must have to count, and to run the jobs.
                type: object
                additionalProperties:
                  type: string
              checkInterval:
                maxLength: 32
                pattern: ^(([0-9]+(\.[0-9]+)?) ?(us|µs|ms|s|m|h) ?)+$
                type: string
                description: How often to look for new weights at the model's URI, such as 24h. Never, if absent.
                x-kubernetes-validations:
                - rule: self.matches('[1-9]')
                  message: must be longer than zero
              pinnedVersion:
                maxLength: 71
                minLength: 1
                type: string
                description: The model.version that serves, or the start of its digest with sha256:. It must have passed its
                  check.
              acceptRegression:
                maxLength: 253
                minLength: 1
                type: string
                description: The one version that may serve although it failed the check. It also takes a digest, or an engine's
                  name.
              serving:
                description: A Deployment and a Service of the TunedModel's name, which serve its current engine.
                properties:
                  replicas:
                    default: 1
                    description: The number of servers. `kubectl scale` and autoscalers set it.
                    exclusiveMaximum: true
                    minimum: 0
                    type: integer
                    maximum: 2147483648
                  target:
                    maxLength: 32
                    type: string
                    description: The target whose engine serves, on that target's hardware. Needed only where there are several.
                  learnTraffic:
                    default: false
                    description: Tune again when the calls that arrive differ in size from those that were tuned for.
                    type: boolean
                  resources:
                    description: Defaults to the target's, with as much memory as two engines need.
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
                  apiKeySecretRef:
                    description: A Secret whose key `keys` has one API key on each line. A request then needs one of them.
                    properties:
                      name:
                        description: The name of the Secret.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                type: object
              keep:
                default: 2
                description: How many earlier engines retention keeps for each target.
                maximum: 100
                minimum: 0
                type: integer
            required:
            - template
            type: object
          status:
            description: A team's view of the catalog, for one model.
            properties:
              observedGeneration:
                type: integer
                description: The generation of the spec that this status is about.
              conditions:
                description: 'Ready: what the spec asks for is current, and serves. Available: some engine does. Reconciling
                  and Stalled.'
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
                type: string
                description: The model's name in the catalog.
              targets:
                description: One entry for each target, including GPU types that no node has just now.
                items:
                  description: What serves on one kind of hardware, and the job that is to improve on it.
                  properties:
                    name:
                      description: The name of the target.
                      type: string
                    current:
                      type: string
                      description: The name of the current engine.
                    version:
                      type: string
                      description: The model.version of the current engine.
                    speedup:
                      description: The current engine's gain over the untuned model.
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
                    job:
                      type: string
                      description: The latest TuningJob.
                    reason:
                      type: string
                      description: Why the target is not up to date, in one word.
                    message:
                      type: string
                      description: The cause and the fix, in a sentence.
                    gpu:
                      description: A kind of GPU among the nodes, and how a pod asks for it.
                      properties:
                        nodeSelector:
                          description: The labels that its nodes have.
                          type: object
                          additionalProperties:
                            type: string
                        resource:
                          type: string
                          description: The resource of a MIG profile. Absent for nvidia.com/gpu.
                      required:
                      - nodeSelector
                      type: object
                    engine:
                      type: object
                      description: The spec of the current Engine, for servers that may not read the cluster's catalog.
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                type: array
              weights:
                description: The last check of the model's URI for new weights.
                properties:
                  time:
                    description: The time at which the check began.
                    type: string
                  run:
                    description: A digest of the template that was checked.
                    type: string
                  digest:
                    type: string
                    description: The digest of the weights that the check found.
                  message:
                    type: string
                    description: The reason why the check found no weights.
                required:
                - time
                - run
                type: object
              url:
                type: string
                description: The servers' address in the cluster. gRPC is on port 8001.
              replicas:
                type: integer
                description: The number of servers.
              readyReplicas:
                type: integer
                description: How many of them take requests.
              selector:
                type: string
                description: The labels of their pods, for an autoscaler.
              serving:
                description: The servers of a TunedModel.
                properties:
                  target:
                    description: The target whose engines they run.
                    type: string
                  engine:
                    description: An engine that servers run, and what they need for it.
                    properties:
                      name:
                        description: The name of the engine.
                        type: string
                      version:
                        type: string
                        description: Its model.version.
                      uri:
                        description: Its folder in the store.
                        type: string
                      digest:
                        description: The digest of its engine.json.
                        type: string
                      image:
                        description: An image that has its runtime.
                        type: string
                      memoryBytes:
                        description: The memory that it took when it was tuned.
                        type: integer
                    required:
                    - name
                    - uri
                    - digest
                    - image
                    - memoryBytes
                    type: object
                  offer:
                    description: An engine that the servers are trying.
                    properties:
                      engine:
                        description: The name of the engine.
                        type: string
                      time:
                        description: When they were told of it.
                        type: string
                    required:
                    - engine
                    - time
                    type: object
                  refused:
                    description: An engine that did not prove itself on live calls.
                    properties:
                      engine:
                        description: The name of the engine.
                        type: string
                      message:
                        description: What a server found.
                        type: string
                    required:
                    - engine
                    - message
                    type: object
                required:
                - target
                type: object
              traffic:
                description: The sizes of the calls that the servers got, which take the place of the template's inputs.traffic.
                properties:
                  time:
                    description: When they were learned.
                    type: string
                  inputs:
                    description: A digest of the template's inputs at that time. Other inputs end this mix.
                    type: string
                  mix:
                    description: The sizes, and their shares.
                    items:
                      description: One size of call, and how common it is.
                      properties:
                        rows:
                          maximum: 65536
                          minimum: 1
                          type: integer
                          description: The rows of the call. Defaults to a full batch, of whichever size is tuned.
                        dims:
                          description: The size of each dynamic axis. One that is left out has its usual size.
                          maxProperties: 64
                          type: object
                          additionalProperties:
                            minimum: 0
                            type: integer
                        share:
                          description: The share of the calls that have this size, or their number. Only the ratios between
                            the entries count.
                          exclusiveMinimum: true
                          maximum: 1000000000000.0
                          type: number
                          minimum: 0
                      type: object
                    type: array
                required:
                - time
                - inputs
                - mix
                type: object
            type: object
            default:
              observedGeneration: 0
        x-kubernetes-validations:
        - rule: '!has(self.spec.serving) || self.metadata.name.matches(''^[a-z][-a-z0-9]*$'')'
          message: 'with spec.serving, the name is a Service''s too: start it with a letter, and use no dots'
        - rule: self.metadata.name.size() <= 63
          message: the name of a model has at most 63 characters
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.serving.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
