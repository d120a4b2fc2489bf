# Because name= is fixed, a retry skips the finished trials and resumes the others. After you edit net.py, change name=.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: custom-model
spec:
  entrypoint: >-
    jobs/sweep.py data=s3://$BUCKET/shards/photos storage=s3://$BUCKET/runs
    name=net-against-dssc model=net:Net,dssc-unet lr=1e-3,1e-5 seed=0..4
