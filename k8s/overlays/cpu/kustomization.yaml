# This overlay is for kind or minikube. It includes an S3 server with a bucket, and runs the demo as a RayJob.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: segcore
resources:
  - ../../base
  - s3.yaml
  - demo.yaml
images:
  - name: segcore
    newTag: cpu
configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - BUCKET=segcore
      - AWS_ENDPOINT_URL=http://s3:8333
      - AWS_DEFAULT_REGION=us-east-1
      - AWS_EC2_METADATA_DISABLED=true
generatorOptions:
  disableNameSuffixHash: true
components:
  - with-bucket
  - ../../jobs/common
