"""The capabilities again, through the compiler and the agent, on this machine and on an emulated Arm."""

import edgeship
import pytest

from tests.convert import forms
from tests.convert.harness import Function, assert_like_eager

STEPS = {
    forms.two_tensors: 10, forms.python_scalars: 10, forms.casts: 8, forms.several_results: 3,
    forms.max_pool3d: 12, forms.avg_pool3d: 12, forms.adaptive_pool3d: 5, forms.squeeze: 4,
    forms.all_and_any: 10, forms.dilated_convolution: 12, forms.transposed_convolution: 12, forms.dilation: 6,
}  # fmt: skip
TARGETS = [("host", "local"), ("raspberry-pi-4", "emulator")]

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def check_compiled(parts, target, connect):
    def model(*tensors):
        remaining = iter(tensors)
        return [function(*(next(remaining) for _ in inputs)) for function, inputs in parts]

    inputs = tuple(tensor for _, inputs in parts for tensor in inputs)
    with edgeship.connect(edgeship.build(Function(model), inputs, target=target), connect) as session:
        assert_like_eager(session.run, model, *inputs)


@pytest.mark.parametrize(("target", "connect"), TARGETS)
def test_some_forms_of_every_capability(target, connect):
    check_compiled([capability(step) for capability, step in STEPS.items()], target, connect)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "connect"), TARGETS)
@pytest.mark.parametrize("capability", forms.CAPABILITIES, ids=lambda function: function.__name__)
def test_every_form(capability, target, connect):
    check_compiled([capability()], target, connect)
