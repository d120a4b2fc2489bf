# This patch adds a second worker group, which is a copy of the CPU group with one GPU per pod.
- {op: copy, from: /spec/workerGroupSpecs/0, path: /spec/workerGroupSpecs/1}
- {op: replace, path: /spec/workerGroupSpecs/1/groupName, value: gpu}
- {op: replace, path: /spec/workerGroupSpecs/1/maxReplicas, value: 8}
# Ray would start a GPU pod for CPU work once the CPU group is full. segcore never schedules CPU work on a group with this label.
- {op: add, path: /spec/workerGroupSpecs/1/labels, value: {segcore/gpu: "true"}}
- op: add
  path: /spec/workerGroupSpecs/1/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
- op: replace
  path: /spec/workerGroupSpecs/1/template/spec/containers/0/resources
  value:
    requests: {cpu: "3", memory: 12Gi, nvidia.com/gpu: 1}
    limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
- op: replace
  path: /spec/workerGroupSpecs/1/template/spec/containers/0/env/0
  value: {name: SEGCORE_CACHE_GB, value: "40"}  # The decoded Cityscapes dataset takes 29 GB.
- op: replace
  path: /spec/workerGroupSpecs/1/template/spec/volumes/0
  value: {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
- op: replace
  path: /spec/workerGroupSpecs/1/template/spec/volumes/1
  value: {name: cache, emptyDir: {sizeLimit: 50Gi}}
