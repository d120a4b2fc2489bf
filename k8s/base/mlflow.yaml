# The MLflow server requires a login. It proxies artifacts to the bucket, so its clients need no S3 keys.
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app: mlflow}
  ports: [{name: http, port: 5000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: mlflow}}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      serviceAccountName: mlflow
      enableServiceLinks: false  # Service links would set MLFLOW_PORT to a URL.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: mlflow
          image: segcore
          imagePullPolicy: IfNotPresent
          command:
            - mlflow
            - server
            - --app-name=basic-auth
            - --host=0.0.0.0
            - --port=5000
            - --workers=1
            - --backend-store-uri=postgresql+psycopg2://mlflow@postgres:5432/mlflow
            - --artifacts-destination=s3://$(BUCKET)/mlflow-artifacts
            # MLflow returns 403 for any other Host header. localhost is for `kubectl port-forward`.
            - --allowed-hosts=mlflow:5000,mlflow.segcore:5000,mlflow.segcore.svc:5000,mlflow.segcore.svc.cluster.local:5000,localhost:*,127.0.0.1:*
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: s3, optional: true}
          env:
            - {name: MLFLOW_AUTH_CONFIG_PATH, value: /etc/mlflow/login.ini}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_ENABLE_AI_GATEWAY, value: "false"}
            - name: PGPASSWORD  # The password is not in the URI, because MLflow logs the URI.
              valueFrom: {secretKeyRef: {name: mlflow, key: database-password}}
            - name: MLFLOW_AUTH_ADMIN_PASSWORD
              valueFrom: {secretKeyRef: {name: mlflow, key: admin-password}}
            - name: MLFLOW_FLASK_SERVER_SECRET_KEY
              valueFrom: {secretKeyRef: {name: mlflow, key: session-key}}
          ports: [{containerPort: 5000}]
          startupProbe:
            httpGet: {path: /health, port: 5000}
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 768Mi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: login, mountPath: /etc/mlflow, readOnly: true}]
      volumes:
        - name: login
          configMap: {name: mlflow-login}
