# Scales the TunedModel minilm so that each server has about 16 unanswered requests.
# The metric must reach the custom metrics API, as it does through prometheus-adapter's default rules.
# Leave spec.serving.replicas out of the TunedModel's manifest, or each apply would set it back.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: minilm}
spec:
  scaleTargetRef: {apiVersion: enginetune.dev/v1alpha1, kind: TunedModel, name: minilm}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: enginetune_serve_pending_requests}
        target: {type: AverageValue, averageValue: "16"}
