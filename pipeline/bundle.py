"""A bundle: the folder that holds one model, compiled for one target."""

from .profiles import Profile
from .signature import Check, Record, Signature

FORMAT = 1

MANIFEST = "manifest.json"
AGENT = "agent"
WEIGHTS = "weights.safetensors"
OBJECT = "model.o"


class Parameter(Record):
    """One of the arguments of the compiled `main` that follow the model's inputs.

    It is what the compiled `function` returns for these weights or, with no function, the one weight itself.
    """

    function: str | None
    weights: tuple[str, ...]


class Program(Record):
    """How to call the compiled code.

    `main(*inputs, *parameters)` returns a tuple of the outputs. Where there are guards, a vector of
    uint8 follows them: element i is not 0 when the inputs were bad in the way that `guards[i]` says.
    """

    parameters: tuple[Parameter, ...]
    guards: tuple[str, ...] = ()


class CaseEntry(Record):
    name: str  # the sample's file name, or how the case was made
    file: str


class Manifest(Record):
    format: int = FORMAT
    model: str
    target: str
    profile: Profile
    signature: Signature
    checks: dict[str, Check]  # by output name; every output has one
    max_latency_ms: float | None = None
    program: Program
    cases: tuple[CaseEntry, ...]
    warnings: tuple[str, ...] = ()  # weak checks, repeated in every validation
    versions: dict[str, str]
    files: dict[str, str]  # path in the bundle -> "sha256:…", for every file but the manifest
