name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  # This job follows the steps of docs/kubernetes.md. The runner provides kind, kubectl, Helm and Docker.
  kind:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Create a cluster and install KubeRay
        run: |
          kind create cluster
          helm repo add kuberay https://ray-project.github.io/kuberay-helm/
          helm install kuberay-operator kuberay/kuberay-operator --version 1.7.0 -f k8s/kuberay-values.yaml --wait
      - name: Build the image
        run: |
          docker build -t segcore:cpu --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
          kind load docker-image segcore:cpu
      - name: Train the demo as a RayJob
        run: |
          k8s/make-secrets.sh cpu
          kubectl apply -k k8s/overlays/cpu
          kubectl -n segcore wait rayjob/demo --for=jsonpath='{.status.jobStatus}'=SUCCEEDED --timeout=20m
      - name: Submit a sweep to the long-running cluster
        run: |
          pip install "ray[default]==$(sed -n 's/^ray==//p' requirements.lock)"
          kubectl -n segcore port-forward service/segcore-head-svc 8265 &
          curl --silent --output /dev/null --retry 20 --retry-connrefused http://127.0.0.1:8265/
          RAY_AUTH_TOKEN=$(kubectl -n segcore get secret ray-token -o 'jsonpath={.data.auth_token}' | base64 -d)
          export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265 RAY_AUTH_MODE=token RAY_AUTH_TOKEN
          ray job submit jobs/sweep.py demo model=dssc-unet-small,unet-small seed=0,1 storage=s3://segcore/runs name=first
      - name: Print resources and logs
        if: failure()
        run: |
          kubectl -n segcore get pods,rayclusters,rayjobs,events
          kubectl -n segcore logs --selector 'app in (ray, submitter, mlflow, s3)' --all-containers --prefix --tail=200
