from pathlib import Path

from PIL import Image
from torchvision import transforms


def samples():
    normalize = transforms.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    for path in sorted((Path(__file__).parent.parent / "photos").glob("*.jpg")):
        picture = Image.open(path).convert("RGB").resize((384, 256))
        yield {"pixel_values": normalize(transforms.ToTensor()(picture))[None]}
