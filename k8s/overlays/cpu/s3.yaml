# SeaweedFS provides S3. Only its S3 port authenticates requests, so its other components listen on loopback.
apiVersion: v1
kind: Service
metadata:
  name: s3
spec:
  selector: {app: s3}
  ports: [{name: s3, port: 8333}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: s3
spec:
  podSelector: {matchLabels: {app: s3}}
  ingress:
    - from:
        - podSelector: {matchExpressions: [{key: app, operator: In, values: [ray, mlflow, sync]}]}
      ports: [{port: 8333}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: s3
spec:
  serviceName: s3
  selector: {matchLabels: {app: s3}}
  template:
    metadata:
      labels: {app: s3}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: s3
          image: chrislusf/seaweedfs:4.18
          command:
            - weed
            - server
            - -dir=/data
            - -ip=127.0.0.1
            - -ip.bind=127.0.0.1
            - -master.telemetry=false
            - -master.port.grpc=9334  # On the default port, this version reconnects in an endless loop that uses a whole core.
            - -master.volumeSizeLimitMB=256
            - -volume.max=100
            - -volume.preStopSeconds=0
            - -s3
            - -s3.ip.bind=0.0.0.0
            - -s3.port.iceberg=0
          envFrom:
            - secretRef: {name: s3}  # This secret is required, because SeaweedFS allows anonymous access without keys.
          ports: [{containerPort: 8333}]
          readinessProbe:
            tcpSocket: {port: 8333}
          livenessProbe:
            tcpSocket: {port: 8333}
            initialDelaySeconds: 120
          resources:
            requests: {cpu: 50m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
