# For compose.yaml, whose services these host names are.
version: 1
stages: [convert, compile, package, validate, publish, rollout]

models:
  classifier:
    source: {python: ../examples/classifier.py:build}
    inputs:
      image: {shape: [1, 3, 224, 224], dtype: float32}
    samples: {python: ../examples/classifier.py:samples}

targets:
  cam: {profile: host}

devices:
  cam-01: {target: cam, connect: "ssh://edge@cam-01", identity_file: /keys/id, known_hosts: /keys/known_hosts}
  cam-02: {target: cam, connect: "ssh://edge@cam-02", identity_file: /keys/id, known_hosts: /keys/known_hosts}

package: {registry: "registry:5000/demo", tag: dev, insecure: true}
rollout: {runtime: process, host: 0.0.0.0, waves: [1, 100%]}
