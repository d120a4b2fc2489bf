# This overlay adds GPU workers that scale to zero, and uses your own bucket. k8s/make-secrets.sh stores the bucket's keys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: segcore
resources:
  - ../../base
images:
  - name: segcore
    newName: segcore  # Set this to the repository that you pushed the image to.
    newTag: gpu
configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - BUCKET=my-bucket
      - AWS_DEFAULT_REGION=us-east-1
      # For an object store other than Amazon S3, add AWS_ENDPOINT_URL.
generatorOptions:
  disableNameSuffixHash: true
patches:
  - path: workers.yaml
    target: {kind: RayCluster}
