# These resources are shared by all overlays. Apply an overlay instead of this directory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: segcore
resources:
  - namespace.yaml
  - network.yaml
  - postgres.yaml
  - mlflow.yaml
  - ray.yaml
  - sync.yaml
configMapGenerator:
  - name: settings  # Each overlay adds BUCKET and the AWS_* variables of its object store.
    literals:
      - MLFLOW_TRACKING_URI=http://mlflow:5000
      - MLFLOW_TRACKING_USERNAME=admin
      - XDG_CACHE_HOME=/cache
      - RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=100  # An evicted pod gets this long to save a checkpoint, within its 120 s grace period.
      - RAY_JOB_STOP_WAIT_TIME_S=100  # `ray job stop` waits equally long, instead of killing the job after 3 s.
  - name: mlflow-login
    files:
      - login.ini
generatorOptions:
  disableNameSuffixHash: true  # Kustomize does not update name references inside Ray's custom resources.
