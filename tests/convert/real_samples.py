"""Real inputs for the real models."""

from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from PIL import Image

PHOTOS = sorted((Path(__file__).parents[2] / "examples/photos").glob("*.jpg"))
PASSAGE = "The night train leaves the harbour at nine, and reaches the mountains by dawn."


def _tokens(model, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer(*texts, return_token_type_ids=False, return_tensors="pt")


def questions():
    for question in ("When does the train leave?", "Where is it at dawn?"):
        yield _tokens("distilbert/distilbert-base-cased-distilled-squad", question, PASSAGE)


def prompts():
    for text in (PASSAGE, "Once upon a"):
        yield _tokens("distilbert/distilgpt2", text)


def photos():
    for path in PHOTOS:
        pixels = np.array(Image.open(path).resize((224, 224)))
        yield torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1


def clips():
    for photo in photos():
        yield torch.stack([photo[..., 56:168, 8 * step : 8 * step + 112] for step in range(8)], dim=2)


def sounds():
    """Synthetic: a rising and a falling whistle, through Whisper's own front end."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    seconds = np.arange(48000) / 16000
    for slope in (150, -100):
        wave = np.sin(2 * np.pi * (800 + slope * seconds) * seconds)
        yield {"input_features": extractor(wave, sampling_rate=16000, return_tensors="pt").input_features}


def seeded(name, samples, **options):
    """With fresh batch norms, a deep network's outputs are too near zero to prove anything."""
    module = torchvision.models.get_model(name, weights=None, **options).train()
    for layer in module.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = None
    with torch.no_grad():
        module(torch.cat(list(samples())))
    return module.state_dict()
