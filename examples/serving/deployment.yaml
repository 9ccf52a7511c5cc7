# Serves the current engine of all-MiniLM-L6-v2, which examples/minilm.yaml tuned in the namespace `default`.
# An init container pulls it at every start. docs/serving.md has the commands, and the changes for a GPU.
apiVersion: v1
kind: ServiceAccount
metadata: {name: minilm, namespace: serving}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: serving-minilm}
rules:
  - {apiGroups: [enginetune.dev], resources: [engines], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: serving-minilm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: serving-minilm}
subjects:
  - {kind: ServiceAccount, name: minilm, namespace: serving}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: minilm, namespace: serving}
data:
  # Stands in for your own server: POST the inputs as JSON, and get the outputs.
  server.py: |
    import json
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    import enginetune

    engine = enginetune.load("/engine")


    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                outputs = engine.run(json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0)))))
                status, answer = 200, {name: array.tolist() for name, array in outputs.items()}
            except ValueError as error:
                status, answer = 400, {"error": str(error)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())


    ThreadingHTTPServer(("", 8080), Handler).serve_forever()
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: minilm, namespace: serving}
spec:
  selector:
    matchLabels: {app: minilm}
  template:
    metadata:
      labels:
        app: minilm
        enginetune.dev/store-access: "true"  # the bundled store admits only pods with this label
    spec:
      serviceAccountName: minilm
      terminationGracePeriodSeconds: 5
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: pull
          # The server's own image, so that it picks an engine for the runtime that the server has.
          image: &image localhost/enginetune-tuner-cpu:0.1.0
          args: [catalog, pull, all-MiniLM-L6-v2, /engine, --namespace=default]
          envFrom:
            - secretRef: {name: enginetune-store}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: engine, mountPath: /engine}
      containers:
        - name: server
          image: *image
          command: [python, /app/server.py]
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          securityContext: *restricted
          volumeMounts:
            - {name: engine, mountPath: /engine, readOnly: true}
            - {name: app, mountPath: /app}
      volumes:
        - {name: engine, emptyDir: {}}
        - {name: app, configMap: {name: minilm}}
---
apiVersion: v1
kind: Service
metadata: {name: minilm, namespace: serving}
spec:
  selector: {app: minilm}
  ports:
    - {name: http, port: 80, targetPort: http}
