# Because name= is fixed, a retry resumes the run. For a new run, change both name= and the RayJob's name.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: train
spec:
  entrypoint: >-
    jobs/train_dssc.py data=s3://$BUCKET/shards/cityscapes storage=s3://$BUCKET/runs
    name=dssc-cityscapes workers=2:4 batch_size=16 epochs=200
