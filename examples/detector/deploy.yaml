# DETR, an object detector. It returns 100 candidates: the caller keeps those that score well.
version: 1

models:
  detector:
    source: {huggingface: facebook/detr-resnet-50, class: AutoModelForObjectDetection}
    samples: {python: pictures.py:samples}
    outputs:
      logits: {top_k: 1}
      boxes: {from: pred_boxes}
      "*hidden_state": {drop: true}

targets:
  server: {profile: host}
