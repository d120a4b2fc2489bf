# An init container delays each head until the S3 server is running and has the bucket, so one `kubectl apply` is enough.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayCluster}
    patch: |
      - op: add
        path: /spec/headGroupSpec/template/spec/initContainers
        value:
          - name: bucket
            image: segcore
            imagePullPolicy: IfNotPresent
            command:
              - python
              - -c
              - |
                import os, boto3, tenacity
                s3, bucket = boto3.client("s3"), os.environ["BUCKET"]
                for attempt in tenacity.Retrying(wait=tenacity.wait_fixed(3), stop=tenacity.stop_after_delay(900), reraise=True):
                    with attempt:
                        if bucket not in [found["Name"] for found in s3.list_buckets()["Buckets"]]:
                            s3.create_bucket(Bucket=bucket)
            envFrom:
              - configMapRef: {name: settings}
              - secretRef: {name: s3}
            resources:
              requests: {cpu: 50m, memory: 128Mi}
              limits: {cpu: "1", memory: 256Mi}
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
