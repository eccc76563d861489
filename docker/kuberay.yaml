# A cluster of four shards, for Kubernetes with the KubeRay operator. Build the image with Ray in it, push it to your
# registry, and name it below:
#   docker build -f docker/Dockerfile.ray -t tensorsession-cluster:0.1.0 .
#   kubectl create secret generic tensorsession --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f docker/kuberay.yaml
# Other pods connect to tensorsession-cluster:8470, and learn the other shards' addresses there.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tensorsession-cluster
spec:
  # Shared, so that a shard can come back on another pod. Its file system needs a working fsync.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 40Gi
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tensorsession
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # so that no shard runs here
      include-dashboard: "true" # KubeRay submits the job below to it
    template:
      metadata:
        labels: &labels
          app.kubernetes.io/name: tensorsession-cluster
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 100
          fsGroupChangePolicy: OnRootMismatch
        containers:
          - name: ray
            image: &image tensorsession-cluster:0.1.0
            resources:
              limits: { cpu: "1", memory: 4Gi }
  workerGroupSpecs:
    - groupName: shards
      replicas: 4
      minReplicas: 4
      maxReplicas: 4
      rayStartParams:
        object-store-memory: "100000000" # tensors do not pass through it
      template:
        metadata:
          labels: *labels
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          terminationGracePeriodSeconds: 60
          securityContext: *user
          containers:
            - name: ray
              image: *image
              resources:
                limits: { cpu: "2", memory: 8Gi }
              lifecycle:
                preStop: # or the container would end, with Ray, before the pod's shards had saved their state
                  exec:
                    command: [tensorsession, cluster, drain, --address, auto]
              volumeMounts:
                - { name: state, mountPath: /state }
                - { name: token, mountPath: /etc/tensorsession, readOnly: true }
          volumes:
            - name: state
              persistentVolumeClaim: { claimName: tensorsession-cluster }
            - name: token
              secret: { secretName: tensorsession, defaultMode: 0440 }
---
# Starts the shards, which outlive it. Apply it again if the head is ever lost.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tensorsession-up
spec:
  clusterSelector:
    ray.io/cluster: tensorsession
  # A third of each pod's memory, so that it has room for the shard of a pod that dies.
  entrypoint: >-
    tensorsession cluster up --shards 4 --address auto --listen 0.0.0.0:8470 --direct-listen 8480
    --state-dir /state --token-file /etc/tensorsession/token --max-memory 2700MiB --log-format json
---
# It lists every worker, and a client tries each until it finds the one that has port 8470, which is shard 0's.
apiVersion: v1
kind: Service
metadata:
  name: tensorsession-cluster
spec:
  clusterIP: None
  selector:
    ray.io/cluster: tensorsession
    ray.io/node-type: worker
  ports:
    - name: grpc
      port: 8470
---
# Whoever reaches Ray's own ports can run any code, so only the shards' ports are open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tensorsession-cluster
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: tensorsession-cluster
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: tensorsession-cluster
        - podSelector:
            matchLabels:
              batch.kubernetes.io/job-name: tensorsession-up
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/name: kuberay-operator
    - ports:
        - { port: 8470, endPort: 8473 }
        - { port: 8480, endPort: 8483 }
