# The images REGISTRY/enginetune-NAME, where NAME is operator, tuner-cpu, tuner-gpu or tuner-export.
image:
  registry: localhost
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # For the operator and the store. Tuning pods run in other namespaces: see tuner.all.imagePullSecrets.
  pullSecrets: []

# The user and the group of every pod: a number, or "cluster" to let the cluster pick them.
# "auto" is "cluster" on OpenShift, and 65532 elsewhere.
userId: auto

# The namespaces whose TuningJobs are served. Empty means all.
watchNamespaces: []

operator:
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}

# Defaults for the pods of every job. Each of all, prepare, cpu and cuda takes the scheduling fields of a target:
# image, imagePullSecrets, resources, nodeSelector, tolerations, runtimeClassName, priorityClassName,
# serviceAccountName and podTemplate. A pod gets `all`, then its own group, then what its TuningJob says.
tuner:
  all:
    resources:
      # While no value sets another size of memory, the cuda group asks for 8Gi: TensorRT's builder needs more.
      requests: {cpu: "1", memory: 2Gi}
  prepare: {}
  cpu: {}
  cuda:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # How many pods of one stage may fail before the stage does. Evicted and preempted pods do not count.
  retries: 3
  # How long a pod waits for a store that does not answer, before it fails.
  storePatienceSeconds: 300
  # How many TunedModels are tuned again for a new image at a time.
  upgradesAtOnce: 3

# For TunedModels with serving.learnTraffic. A new mix is tuned for once three windows in a row have had it.
learnTraffic:
  window: 1h
  # A window lasts until it has this many calls.
  minCalls: 500
  # The least time between two mixes of one model.
  pause: 24h

# `helm test` runs `enginetune doctor` where a worker would run. See docs/doctor.md.
test:
  # cuda takes a GPU. Set cpu on a cluster that has none.
  device: cuda

# The price of an hour of each GPU, by its name or a pattern with *, as in {NVIDIA-L4: 0.8, "*H100*": 6.9}.
# Each Engine then shows its cost for a million samples.
prices: {}

# What the author of a TuningJob may ask for. The lists take patterns with *.
policy:
  images: ["*"]
  # In addition to the one in the defaults above.
  serviceAccounts: []
  # Those of Kubernetes itself, named system-*, are always refused.
  priorityClasses: ["*"]
  allowPrivileged: false
  allowHostPaths: false
  allowHostNetwork: false
  # For each namespace. null lifts a limit.
  limits:
    # Of one job. A job with the default budget gets this one if it is shorter.
    budgetTime: 24h
    workers: 64
    # At a time. A job that would exceed these waits.
    runningJobs: 16
    gpus: 8
  # In place of those, by the name of a namespace.
  namespaceLimits: {}

# Where studies and engines are kept, unless a job names its own storage.
store:
  # An s3://, gs:// or az:// URI. Setting it leaves out the bundled store.
  uri: ""
  # A Secret in the release's namespace, with keys such as AWS_ACCESS_KEY_ID. The bundled store makes its own if
  # this is empty. Jobs never get these keys: a gateway gives each namespace keys to its own data alone.
  existingSecret: ""
  # Copies that Secret beside each job instead, so that every namespace can read all of the uri. A gs:// or az:// uri
  # with keys needs this, since the gateway speaks only S3.
  shareKeys: false
  # Of the gateway before an s3:// uri.
  gatewayReplicas: 2
  # Another store by the name of a namespace, as in {fraud: {uri: s3://fraud-engines, secretRef: {name: keys}}}.
  # That Secret is in the namespace itself.
  namespaces: {}
  bundled:
    image: chrislusf/seaweedfs:4.18
    size: 50Gi
    # What each namespace may store: a size, or a percentage of the volume without its reserve.
    quota: 40%
    # In place of that, by the name of a namespace, as in {vision: 30Gi}.
    namespaceQuotas: {}
    # Empty means the cluster's default class.
    storageClassName: ""
    resources:
      requests: {cpu: 100m, memory: 256Mi}
    nodeSelector: {}
    tolerations: []
    # It also covers the gateway before an s3:// uri.
    networkPolicy:
      enabled: true
      # Peers to admit besides the pods labelled enginetune.dev/store-access: "true".
      extraFrom: []

# Prunes the catalog and the bundled store on a schedule. See docs/catalog.md.
retention:
  enabled: true
  schedule: "17 3 * * *"
  # Earlier engines to keep for a roll-back, for each model and target.
  keep: 2
  # Nothing younger goes.
  idle: 168h
  # Also remove the engines that were tuned before the chart had retention.
  firstRelease: false
  # Also run where store.uri names a bucket of your own.
  pruneStoreUri: false

# Pushes each promoted engine to URI/NAMESPACE/MODEL, under its name and its target's. See docs/registries.md.
push:
  # oci://REGISTRY/PREFIX. Empty means off.
  uri: ""
  schedule: "*/5 * * * *"
  # A Secret of the type kubernetes.io/dockerconfigjson in the release's namespace.
  existingSecret: ""
  plainHttp: false
  # oci://IMAGE to put the engines on. KServe needs one with a shell.
  base: ""

# The pods of retention and push.
upkeep:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # For a cloud's workload identity, where the store has no keys.
  serviceAccountAnnotations: {}

# See docs/monitoring.md. The monitors and the alerts need the Prometheus Operator's CRDs.
monitoring:
  # On the monitors and the rule, for a Prometheus that selects them by label.
  labels: {}
  # Scrapes the operator and the bundled store.
  serviceMonitor: {enabled: false, interval: 30s}
  # Scrapes the tuning pods and the servers.
  podMonitor: {enabled: false, interval: 15s}
  # prometheus.io/scrape and prometheus.io/port on all of those pods, in place of the monitors.
  annotations: {enabled: false}
  alerts:
    enabled: false
    # Names of alerts to leave out.
    disabled: []
    # Added to every alert.
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    # Empty means the release's.
    namespace: ""
    labels: {grafana_dashboard: "1"}
    annotations: {}

rbac:
  # Let the built-in view, edit and admin roles cover TuningJobs and TunedModels.
  aggregate: true
  # Subjects that may read the catalog. Engines are cluster-scoped, so a role bound in a namespace does not reach them.
  catalogReaders: []
