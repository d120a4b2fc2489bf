# Select the overlay here: gpu, gpu-role or cpu. The RayJobs copy its cluster spec, and applying a job also applies it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../overlays/gpu
