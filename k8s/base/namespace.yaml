apiVersion: v1
kind: Namespace
metadata:
  name: segcore
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# Ray's pods use this account. KubeRay grants it permission to scale the cluster.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ray
---
# The other pods that access the bucket use this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mlflow
automountServiceAccountToken: false
