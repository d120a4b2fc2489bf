# Kustomize appends a hash of the files to the ConfigMap's name, and these entries make it update the RayJob's volumes.
# Applying edited files therefore creates a new ConfigMap, instead of changing the code in running pods.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: RayJob, path: spec/rayClusterSpec/headGroupSpec/template/spec/volumes/configMap/name}
      - {kind: RayJob, path: spec/rayClusterSpec/workerGroupSpecs/template/spec/volumes/configMap/name}
