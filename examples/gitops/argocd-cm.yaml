# Merge this into Argo CD's ConfigMap: kubectl -n argocd patch configmap argocd-cm --patch-file FILE
data:
  resource.customizations.health.enginetune.dev_TunedModel: &check |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation or status.conditions == nil then
      return {status = "Progressing", message = "The operator has not seen this spec yet."}
    end
    local holds, message = {}, ""
    for _, condition in ipairs(status.conditions) do
      holds[condition.type] = condition.status == "True"
      if condition.type == "Ready" then message = condition.message end
    end
    if holds.Ready then return {status = "Healthy", message = message} end
    if holds.Stalled then return {status = "Degraded", message = message} end
    if (obj.spec.template or obj.spec).suspend then return {status = "Suspended", message = message} end
    return {status = "Progressing", message = message}
  resource.customizations.health.enginetune.dev_TuningJob: *check
