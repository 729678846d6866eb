# One job on a cluster of its own, which KubeRay (1.6 or later) starts, scales and removes.
# Name your image, make the two secrets as docs/clusters.md describes, and then:
#
#   kubectl apply -f cluster/kubernetes/rayjob.yaml

apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raycd-europe
spec:
  entrypoint: raycd run /home/ray/jobs/landsat-europe.yaml  # the image holds jobs/
  backoffLimit: 2  # after a lost head, a new cluster goes on where the last one stopped
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: raycd-token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      serviceType: ClusterIP  # the Jobs API runs any code: never NodePort, LoadBalancer or an Ingress
      rayStartParams: {num-cpus: "0"}  # it runs the driver, and no actor
      template:
        spec:
          containers:
            - name: ray
              image: my-registry/raycd:latest
              envFrom: [{secretRef: {name: raycd-storage}}]
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 32
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: my-registry/raycd:latest
                envFrom: [{secretRef: {name: raycd-storage}}]
                resources:
                  limits: {cpu: "7", memory: 26Gi, nvidia.com/gpu: "1"}
