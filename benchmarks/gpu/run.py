"""Checks the bundles that `build` made on this machine's GPU, or times its models beside PyTorch."""

import argparse
import contextlib
import hashlib
import json
import re
import statistics
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from . import models

_ROUNDS, _CALLS = 5, 200
_DATATYPES = {"float32": "FP32", "int64": "INT64"}


def _manifest(bundle: Path) -> Any:
    return json.loads((bundle / "manifest.json").read_bytes())


def complete(bundle: Path, model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """Give a model's bundle this machine's weights, and eager PyTorch's outputs for them on the CPU."""
    manifest = _manifest(bundle)
    known = models.tensors_of(model) | safetensors.torch.load_file(bundle / "constants.safetensors")
    weights = {name: known[name] for each in manifest["program"]["parameters"] for name in each["weights"]}
    specs = manifest["signature"]
    case = {f"input/{spec['name']}": tensor for spec, tensor in zip(specs["inputs"], inputs, strict=True)}
    with torch.no_grad():
        case[f"output/{specs['outputs'][0]['name']}"] = model(*inputs)
    for name, tensors in {"weights.safetensors": weights, manifest["cases"][0]["file"]: case}.items():
        (bundle / name).parent.mkdir(exist_ok=True)
        safetensors.torch.save_file(
            {key: value.contiguous() for key, value in tensors.items()}, bundle / name
        )
        manifest["files"][name] = f"sha256:{hashlib.sha256((bundle / name).read_bytes()).hexdigest()}"
    (bundle / "manifest.json").write_text(json.dumps(manifest))


@contextlib.contextmanager
def serving(bundle: Path) -> Iterator[str]:
    with subprocess.Popen(
        [bundle / "agent", "serve", "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as agent:
        try:
            said = ""
            while "ready:" not in said and agent.stderr and (line := agent.stderr.readline()):
                said += line
            if "ready:" not in said:
                raise RuntimeError(said)
            yield re.findall(r"http://\S+", said)[0]
        finally:
            agent.terminate()


def served_error(bundle: Path) -> float:
    """The largest error of the first case's output over HTTP, as a share of its largest value."""
    manifest = _manifest(bundle)
    case = safetensors.numpy.load_file(bundle / manifest["cases"][0]["file"])
    inputs = [
        {"name": key[6:], "shape": x.shape, "datatype": _DATATYPES[x.dtype.name], "data": x.ravel().tolist()}
        for key, x in case.items()
        if key.startswith("input/")
    ]
    with serving(bundle) as address:
        url = f"{address}/v2/models/{urllib.parse.quote(manifest['model'])}/infer"
        with urllib.request.urlopen(url, json.dumps({"inputs": inputs}).encode(), timeout=60) as reply:
            (output,) = json.load(reply)["outputs"]
    want = case[f"output/{output['name']}"].ravel()
    return float(np.abs(np.array(output["data"]).ravel() - want).max() / np.abs(want).max())


def check(bundle: Path, wrapper: list[str]) -> bool:
    result = subprocess.run(
        [*wrapper, bundle / "agent", "check"], capture_output=True, text=True, check=False
    )
    passed, remark = result.returncode == 0, f"{len(_manifest(bundle)['checks'])} outputs"
    if passed and bundle.name.startswith("model-") and not wrapper:
        error = served_error(bundle)
        passed = error <= 1e-4 * next(iter(_manifest(bundle)["checks"].values()))["looseness"]
        remark = f"served, with an error of {error:.1e} of the largest value"
    print(f"{'passed' if passed else 'FAILED'}  {bundle.name}: {remark}", flush=True)
    if not passed:
        print(result.stderr[-3000:], result.stdout[-1500:] if wrapper else "", flush=True)
    return passed


def _synchronised_ms(call: Callable[[], object]) -> float:
    samples = []
    for _ in range(_CALLS):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1000)
    return statistics.median(samples)


@torch.no_grad()
def compare(bundle: Path, model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> dict[str, float]:
    precision = _manifest(bundle)["profile"]["precision"]
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = torch.float16 if precision == "float16" else torch.float32
    model = model.to("cuda", dtype)
    inputs = tuple(x.to("cuda", dtype if x.is_floating_point() else None) for x in inputs)
    with torch.cuda.stream(torch.cuda.Stream()):
        _synchronised_ms(lambda: model(*inputs))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(*inputs)
    engines = {
        "edgeship": lambda: json.loads(subprocess.check_output([bundle / "agent", "time"]))["p50_ms"],
        "eager": lambda: _synchronised_ms(lambda: model(*inputs)),
        "graph": lambda: _synchronised_ms(graph.replay),
    }
    rounds = [{name: engine() for name, engine in engines.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in engines}


def bench(kit: Path) -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; milliseconds\n")
    print("| Model | Precision | edgeship | eager | CUDA graph | × eager | × graph |\n|" + " --- |" * 7)
    for precision in ("float32", "tf32", "float16"):
        ratios = []
        for name in models.MODELS:
            if (bundle := kit / f"model-{name}-{precision}").exists():
                ours, eager, graph = compare(bundle, *models.load(name)).values()
                ratios.append(graph / ours)
                times = f"{ours:.3f} | {eager:.3f} | {graph:.3f} | {eager / ours:.1f} | {graph / ours:.2f}"
                print(f"| {name} | {precision} | {times} |", flush=True)
        if ratios:
            print(f"| geometric mean | {precision} | | | | | {statistics.geometric_mean(ratios):.2f} |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.run", description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("--sanitize", action="store_true", help="check under compute-sanitizer")
    parser.add_argument("--bench", action="store_true", help="time the models, once all checks pass")
    options = parser.parse_args()
    for name in models.MODELS:
        for bundle in options.kit.glob(f"model-{name}-*"):
            complete(bundle, *models.load(name))
    wrapper = ["compute-sanitizer", "--error-exitcode", "9"] if options.sanitize else []
    results = [check(bundle, wrapper) for bundle in sorted(options.kit.iterdir())]
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    if options.bench and all(results):
        bench(options.kit)
    return int(not results or not all(results))


if __name__ == "__main__":
    sys.exit(main())
