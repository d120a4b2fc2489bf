# This job sweeps over your own model without a new image. The head and the workers can import the files below.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: segcore
resources:
  - ../site
  - job.yaml
components:
  - ../common
configMapGenerator:
  - name: user-code
    files:  # List each module that net.py imports, too. The limit is 256 KiB in total.
      - net.py
configurations:
  - name-reference.yaml
