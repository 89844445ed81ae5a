# A small video network: uint8 frames in, 3-D convolution and pooling, a boolean and a tuple out.
version: 1

models:
  motion:
    source: {python: motion.py:build, options: {classes: 4}}
    inputs:
      clip: {shape: [1, 3, {name: frames, min: 4, max: 16, multiple_of: 2}, 64, 64], dtype: uint8}
    samples: {python: motion.py:samples}
    outputs:
      scores: {top_k: 1}
      fine_map: {from: "maps:0"}
      "maps:*": {drop: true}

targets:
  server: {profile: host}
  pi: {profile: raspberry-pi-4}
