# The LLM as a service for the whole Kubernetes cluster: `kubectl apply -f cluster/rayservice.yaml`, with KubeRay 1.6 or
# later. First replace REGISTRY, and make the Secret `bfdet-llm`; docs/cluster.md has the steps.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: bfdet-llm
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0  # The pod's network. The service refuses to start there without a key.
      port: 8000
    applications:
      - name: llm
        route_prefix: /v1
        import_path: bfdet_ray.llm.service:application
        runtime_env:
          py_executable: /opt/vllm/bin/python
        args:
          model: Qwen/Qwen3-8B
          engine: vllm
          resources: {bfdet_llm: 1}
          min_replicas: 1
          max_replicas: 4
          max_requests: 2048
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # KubeRay makes the Secret, and gives it to every pod.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-gpus: "0"
      template:
        spec:
          containers:
            - &ray
              name: ray
              image: REGISTRY/bfdet-ray:0.1.0
              env:
                - name: BFDET_LLM_API_KEY
                  valueFrom:
                    secretKeyRef: {name: bfdet-llm, key: api-key}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              securityContext:
                runAsNonRoot: true
                allowPrivilegeEscalation: false
              resources:
                limits: {cpu: "4", memory: 16Gi}
                requests: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: llm
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        resources: {bfdet_llm: "1"}
        labels: {bfdet/role: llm}
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - <<: *ray
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
