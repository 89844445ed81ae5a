"""The capabilities again, through the compiler and the agent, on this machine and on an emulated Arm."""

import edgeship
import pytest

from tests.convert import forms
from tests.convert.harness import assert_like_eager

TARGETS = [("host", "local"), ("raspberry-pi-4", "emulator")]

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def check_compiled(parts, target, connect):
    model = forms.Together(parts)
    with edgeship.connect(edgeship.build(model, model.inputs, target=target), connect) as session:
        assert_like_eager(session.run, model, *model.inputs)


@pytest.mark.parametrize(("target", "connect"), TARGETS)
def test_some_forms_of_every_capability(target, connect):
    check_compiled(forms.some_of_each(), target, connect)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "connect"), TARGETS)
@pytest.mark.parametrize("capability", forms.CAPABILITIES, ids=lambda function: function.__name__)
def test_every_form(capability, target, connect):
    check_compiled([capability()], target, connect)
