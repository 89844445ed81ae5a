"""A pretrained ResNet-18 with two named outputs, and photographs to check it on."""

from pathlib import Path

import timm
import torch
from PIL import Image


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)

    def forward(self, image):
        embedding = self.network.forward_head(self.network.forward_features(image), pre_logits=True)
        return {"logits": self.network.get_classifier()(embedding), "embedding": embedding}


def build():
    return Classifier().eval()


def samples():
    prepare = timm.data.create_transform(224, interpolation="bicubic", crop_pct=0.95)
    for path in sorted((Path(__file__).parent / "photos").glob("*.jpg")):
        yield {"image": prepare(Image.open(path).convert("RGB"))[None]}
