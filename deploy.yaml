# The demo: `make demo`, or `edgeship run`.
version: 1
stages: [convert, compile, package, validate]

models:
  classifier:
    source: {python: examples/classifier.py:build}
    inputs:
      image: {shape: [1, 3, 224, 224], dtype: float32}
    samples: {python: examples/classifier.py:samples}
    outputs:
      logits: {top_k: 5}
      embedding: {min_cosine: 0.9999}
    max_latency_ms: {server: 500}

# None has a device, so each is validated on this machine where it can be, and else under qemu.
targets:
  server: {profile: host}
  pi: {profile: raspberry-pi-4}
  gateway: {profile: x86-64-v3}

package:
  tag: "${GIT_SHA:-dev}"
