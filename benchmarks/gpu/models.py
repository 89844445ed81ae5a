"""Models with seeded weights, which the machine with the GPU can make again instead of fetching."""

from functools import partial

import torch

from ..models import Example, OneOutput, seeded_torchvision


def _encoder() -> Example:
    """The size of all-MiniLM-L6-v2."""
    import transformers

    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    model = transformers.BertModel(config, add_pooling_layer=False)
    return OneOutput(model, "last_hidden_state"), (torch.randint(1000, 30000, (1, 128)),)


MODELS = {
    "ResNet-18": partial(seeded_torchvision, "resnet18", 3, 224, 224),
    "MobileNetV2": partial(seeded_torchvision, "mobilenet_v2", 3, 224, 224),
    "MiniLM-sized": _encoder,
}


def load(name: str) -> Example:
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.eval(), inputs


def tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
