# All ingress to this namespace's pods is denied unless a policy below allows it. `kubectl port-forward` is not affected.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-all
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray
spec:
  podSelector: {matchLabels: {app: ray}}
  ingress:
    - from:  # Ray, gloo and NCCL choose their ports dynamically.
        - podSelector: {matchLabels: {app: ray}}
    - from:
        - podSelector: {matchLabels: {app: submitter}}
        - namespaceSelector: {}
          podSelector: {matchLabels: {app.kubernetes.io/name: kuberay-operator}}
      ports: [{port: 8265}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector: {matchLabels: {app: mlflow}}
  ingress:
    - from:
        - podSelector: {matchExpressions: [{key: app, operator: In, values: [ray, sync]}]}
      ports: [{port: 5000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgres
spec:
  podSelector: {matchLabels: {app: postgres}}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: mlflow}}
      ports: [{port: 5432}]
