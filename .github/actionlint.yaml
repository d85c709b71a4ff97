self-hosted-runner:
  labels: [ascend, cuda, rocm]
