# This component completes a RayJob that has only an entrypoint. The job gets a new dedicated cluster on each attempt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: rayjob.yaml
    target: {kind: RayJob}
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
        options: {create: true}
  - source: {kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.containers.0.image}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.submitterPodTemplate.spec.containers.0.image]
