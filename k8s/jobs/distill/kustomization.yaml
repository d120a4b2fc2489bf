apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: segcore
resources:
  - ../site
  - job.yaml
components:
  - ../common
