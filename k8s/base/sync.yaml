# This CronJob runs `segcore sync`. It sends what MLflow missed during an outage, and terminates the MLflow runs of killed jobs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: sync
spec:
  schedule: "*/15 * * * *"
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        metadata:
          labels: {app: sync}
        spec:
          restartPolicy: Never
          serviceAccountName: mlflow
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: sync
              image: segcore
              imagePullPolicy: IfNotPresent
              command: [segcore, sync, --missing-ok, "s3://$(BUCKET)/runs"]
              envFrom:
                - configMapRef: {name: settings}
                - secretRef: {name: s3, optional: true}
              env:
                - name: MLFLOW_TRACKING_PASSWORD
                  valueFrom: {secretKeyRef: {name: mlflow, key: admin-password}}
              resources:
                requests: {cpu: 50m, memory: 256Mi}
                limits: {cpu: "1", memory: 2Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
