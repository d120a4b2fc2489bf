# Because name= is fixed, a retry skips the finished trials and resumes the others.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sweep
spec:
  entrypoint: >-
    jobs/sweep.py data=s3://$BUCKET/shards/cityscapes storage=s3://$BUCKET/runs
    name=dssc-against-unet model=dssc-unet,unet seed=0..4
