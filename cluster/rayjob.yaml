# One study on a cluster that lasts as long as it does. It needs the KubeRay operator, the image in your
# registry, and a ReadWriteMany claim named tiltlab. A retry resumes from the study folder.
#
#   kubectl create secret generic tiltlab-keys --from-literal=WANDB_API_KEY=...   # optional
#   kubectl apply -f cluster/rayjob.yaml                                          # once image and entrypoint are set
#   kubectl logs -f job/tiltlab
#
# The autoscaler adds workers for queued measurements, and for up to `resources.trials_at_once` trials.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tiltlab
spec:
  entrypoint: tiltlab run experiments/gpu-8b.yaml resources.trials_at_once=3 --out /shared/studies/gpu-8b
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 600
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: &image registry.example.com/tiltlab:0.1.0
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
              envFrom: &secrets # HF_TOKEN, WANDB_API_KEY and AWS_*, if you use them
                - secretRef: {name: tiltlab-keys, optional: true}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: tiltlab}
            - name: shm
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1 # enough for one trial
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: *image
                env: *env
                envFrom: *secrets
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes
