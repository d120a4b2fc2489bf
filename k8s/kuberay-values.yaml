# These are values for the Helm chart of the KubeRay operator.
env:
  # By default, a RayJob fails permanently if its head is unreachable for five minutes, regardless of backoffLimit.
  # Starting a machine and pulling a large image can take longer. With this timeout, the job fails only after the head
  # has restarted, and that failure is retried.
  - {name: RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS, value: "86400"}
