# This long-running cluster accepts `ray job submit`. Each RayJob runs on a copy of this spec.
# KubeRay adds the `ray start` commands, the token, and the readiness and liveness probes of Ray's containers.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: segcore
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: ray-token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    resources:
      requests: {cpu: 50m, memory: 256Mi}
      limits: {cpu: 500m, memory: 512Mi}
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"  # The head runs only each job's driver.
      object-store-memory: "200000000"  # Images never pass through Ray's object store.
    template:
      metadata:
        labels: {app: ray}
        annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
      spec:
        serviceAccountName: ray
        enableServiceLinks: false
        restartPolicy: Never
        terminationGracePeriodSeconds: 120
        securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: ray
            image: segcore
            imagePullPolicy: IfNotPresent
            envFrom:
              - configMapRef: {name: settings}
              - secretRef: {name: s3, optional: true}
            env:
              - name: MLFLOW_TRACKING_PASSWORD  # Only the driver connects to MLflow.
                valueFrom: {secretKeyRef: {name: mlflow, key: admin-password}}
              - {name: PYTHONPATH, value: /code}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: 250m, memory: 1536Mi}
              limits: {cpu: "2", memory: 6Gi}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            volumeMounts:
              - {name: shared-memory, mountPath: /dev/shm}
              - {name: cache, mountPath: /cache}
              - {name: code, mountPath: /code, readOnly: true}
        volumes:
          - name: shared-memory
            emptyDir: {medium: Memory, sizeLimit: 512Mi}
          - name: cache
            emptyDir: {}
          - name: code  # This volume is empty unless a job generates the ConfigMap, as k8s/jobs/custom-model does.
            configMap: {name: user-code, optional: true}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams:
        object-store-memory: "200000000"
      template:
        metadata:
          labels: {app: ray}
        spec:
          serviceAccountName: ray
          automountServiceAccountToken: false
          enableServiceLinks: false
          restartPolicy: Never
          terminationGracePeriodSeconds: 120
          securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: ray
              image: segcore
              imagePullPolicy: IfNotPresent
              envFrom:
                - configMapRef: {name: settings}
                - secretRef: {name: s3, optional: true}
              env:
                - {name: SEGCORE_CACHE_GB, value: "16"}  # The pod is evicted if the cache exceeds the volume's size limit.
                - {name: PYTHONPATH, value: /code}
              resources:
                requests: {cpu: 500m, memory: 1536Mi}
                limits: {cpu: "2", memory: 6Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: cache, mountPath: /cache}
                - {name: code, mountPath: /code, readOnly: true}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 1Gi}
            - name: cache
              emptyDir: {sizeLimit: 24Gi}
            - name: code
              configMap: {name: user-code, optional: true}
