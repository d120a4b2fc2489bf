# Upload the unlabeled images under new/ first. Because name= is fixed, a retry resumes the labeling and the run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distill
spec:
  entrypoint: >-
    jobs/distill.py s3://$BUCKET/runs/dssc-cityscapes s3://$BUCKET/new
    storage=s3://$BUCKET/runs name=mobile-cityscapes workers=2
