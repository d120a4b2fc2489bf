apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: any
spec:
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 120
  submitterPodTemplate:  # KubeRay's default template does not pass Pod Security admission.
    metadata:
      labels: {app: submitter}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: submitter
          image: segcore
          imagePullPolicy: IfNotPresent
          envFrom:
            - configMapRef: {name: settings}  # This pod's shell expands the entrypoint's $BUCKET.
          resources:
            requests: {cpu: 50m, memory: 200Mi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
