# Upload the images under new/ first. A retry or a repeated apply writes only the outputs that are missing or stale.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: predict
spec:
  entrypoint: >-
    jobs/predict.py s3://$BUCKET/runs/dssc-cityscapes s3://$BUCKET/new
    out=s3://$BUCKET/predictions workers=2
