# Upload Cityscapes' two zip files, or your own dataset directories, under raw/ first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: prepare
spec:
  entrypoint: >-
    jobs/prepare.py s3://$BUCKET/raw/cityscapes s3://$BUCKET/shards/cityscapes
