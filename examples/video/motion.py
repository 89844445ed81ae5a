"""The weights are seeded, not trained: give your own with `weights:` beside the source."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn


class Motion(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.fine = nn.Sequential(
            nn.Conv3d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool3d((1, 3, 3), (1, 2, 2))
        )
        self.coarse = nn.Sequential(
            nn.Conv3d(16, 32, 3, padding=(1, 2, 2), dilation=(1, 2, 2)),
            nn.ReLU(),
            nn.AvgPool3d(2, ceil_mode=True),
        )
        self.pool = nn.AdaptiveAvgPool3d(1)
        self.head = nn.Linear(32, classes)

    def forward(self, clip):
        fine = self.fine(clip / 255.0)
        coarse = self.coarse(fine)
        return {
            "scores": self.head(self.pool(coarse).squeeze((2, 3, 4))),
            "moved": (clip[:, :, 1:] != clip[:, :, :-1]).any((1, 3, 4)),
            "maps": (fine, coarse),
        }


def build(classes):
    torch.manual_seed(0)
    return Motion(classes).eval()


def samples():
    """A camera pans across each photograph, and then holds still for a time."""
    for stop, path in enumerate(sorted((Path(__file__).parent.parent / "photos").glob("*.jpg")), start=3):
        photo = np.asarray(Image.open(path).convert("RGB"))
        frames = [photo[96:160, 16 * min(step, stop) :][:, :64] for step in range(8)]
        yield {"clip": np.stack(frames).transpose(3, 0, 1, 2)[None]}
