# A standing cluster that takes studies through `ray job submit`. It needs the KubeRay operator, the image in
# your registry, and a ReadWriteMany claim named tiltlab. The operator puts its token in the secret tiltlab.
#
#   pip install 'ray[default]'
#   kubectl apply -f cluster/raycluster.yaml
#   kubectl port-forward service/tiltlab-head-svc 8265 &
#   export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(kubectl get secret tiltlab -o jsonpath='{.data.auth_token}' | base64 -d)
#   ray job submit --address http://127.0.0.1:8265 --working-dir my-study -- \
#       tiltlab run study.yaml --out /shared/studies/mine
#
# Always give --out: the job's working directory is temporary.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tiltlab
spec:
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
