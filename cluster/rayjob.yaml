# One run on a cluster of its own: `kubectl apply -f cluster/rayjob.yaml`, with KubeRay 1.6 or later.
# First replace REGISTRY and BUCKET, and make the service account `bfdet`; docs/cluster.md has the steps.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: bfdet-lvis
spec:
  entrypoint: python jobs/train_lvis.py
  backoffLimit: 2  # Each new try gets a new cluster, and resumes from the bucket.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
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
        num-cpus: "0"  # Its memory is the driver's.
        num-gpus: "0"
      template:
        spec:
          serviceAccountName: bfdet  # It carries the role for the bucket.
          containers:
            - &ray
              name: ray
              image: REGISTRY/bfdet-ray:0.1.0
              env:
                # No disk is shared, so data and runs are here instead of in `~`.
                - {name: BFDET_HOME, value: "s3://BUCKET"}
              securityContext:
                runAsNonRoot: true
                allowPrivilegeEscalation: false
              resources:
                limits: {cpu: "6", memory: 52Gi}
                requests: {cpu: "6", memory: 52Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: bfdet
            tolerations: &on_gpus
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - <<: *ray
                resources:
                  limits: {cpu: "44", memory: 160Gi, nvidia.com/gpu: "4"}
                  requests: {cpu: "44", memory: 160Gi, nvidia.com/gpu: "4"}
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          num-gpus: "0"  # The image would show it the GPUs of any node that it lands on.
        template:
          spec:
            serviceAccountName: bfdet
            containers:
              - <<: *ray
                resources:
                  limits: {cpu: "12", memory: 48Gi}
                  requests: {cpu: "12", memory: 48Gi}
      - groupName: llm
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        resources: {bfdet_llm: "1"}
        labels: {bfdet/role: llm}
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: bfdet
            tolerations: *on_gpus
            containers:
              - <<: *ray
                resources:
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
