# A registry and two SSH devices, to try every stage on a laptop. From this folder:
#   docker compose run --rm edgeship
#   curl localhost:8001/v2/models/classifier
#   docker compose --profile tools down --volumes
name: edgeship-demo

x-device: &device
  build: {context: ., dockerfile: device.Dockerfile}
  init: true
  volumes: ["keys:/keys:ro"]
  depends_on:
    keys: {condition: service_completed_successfully}

services:
  keys:
    build: {context: ., dockerfile: device.Dockerfile}
    volumes: ["keys:/keys"]
    command:
      - sh
      - -ec
      - |
        cd /keys
        for key in id host; do [ -e "$$key" ] || ssh-keygen -q -t ed25519 -N '' -f "$$key"; done
        echo "cam-01,cam-02 $$(cat host.pub)" > known_hosts

  cam-01:
    <<: *device
    ports: ["127.0.0.1:8001:8000"]

  cam-02:
    <<: *device
    ports: ["127.0.0.1:8002:8000"]

  registry:
    image: registry:2
    ports: ["127.0.0.1:5001:5000"]  # macOS uses 5000 itself

  edgeship:
    build: {context: .., dockerfile: docker/builder.Dockerfile}
    profiles: [tools]
    volumes: ["..:/project:ro", "keys:/keys:ro", "cache:/cache"]
    depends_on: [cam-01, cam-02, registry]
    command: [run, docker/deploy.yaml, --out, /cache/build]

volumes:
  keys:
  cache:
