# The nightly update: a standing head whose workers exist only while there is work, and a CronJob
# that submits to it. Name your image, make the two secrets as docs/clusters.md describes, and then:
#
#   kubectl apply -f cluster/kubernetes/schedule.yaml

apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raycd
spec:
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
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: my-registry/raycd:latest
              envFrom: [{secretRef: {name: raycd-storage}}]
              resources:
                limits: {cpu: "7", memory: 26Gi}
---
# Not KubeRay's RayCronJob, which would start a run while the last one is still going.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: raycd-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          containers:
            - name: submit
              image: my-registry/raycd:latest
              # It waits for the job and fails with it, which is what Forbid goes by.
              command: [ray, job, submit, "--address=http://raycd-head-svc:8265", --working-dir=jobs]
              args: [--, raycd, run, nightly.yaml, --workers=56]
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: raycd-token, key: auth_token}}
              resources:
                limits: {cpu: 500m, memory: 1Gi}
