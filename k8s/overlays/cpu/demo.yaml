apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: demo
spec:
  entrypoint: >-
    jobs/train_dssc.py demo storage=s3://$BUCKET/runs name=demo
