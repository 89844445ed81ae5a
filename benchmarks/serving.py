"""What `agent serve` adds to an inference, its rate, and whether its answers stay right and memory flat."""

import argparse
import json
import re
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count

import edgeship
import numpy as np
import torch

from . import models


@dataclass(frozen=True)
class Server:
    bundle: edgeship.Bundle
    port: int

    def metric(self, name: str) -> float:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.port}/metrics") as response:
            return float(re.findall(rf"^{name} (\S+)$", response.read().decode(), re.MULTILINE)[0])

    def request(self, x: np.ndarray) -> bytes:
        """Binary in both directions, as tritonclient sends it."""
        manifest = self.bundle.manifest
        tensor = {"name": manifest.signature.inputs[0].name, "datatype": "FP32", "shape": x.shape}
        tensor["parameters"] = {"binary_data_size": x.nbytes}
        text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
        head = f"POST /v2/models/{manifest.model}/infer HTTP/1.1\r\nHost: localhost\r\n"
        head += (
            f"Inference-Header-Content-Length: {len(text)}\r\nContent-Length: {len(text) + x.nbytes}\r\n\r\n"
        )
        return (head + text).encode() + x.tobytes()


class Client:
    """On a bare socket, since an HTTP library in Python takes longer than the server."""

    def __init__(self, server: Server) -> None:
        self._socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._answers = self._socket.makefile("rb")

    def call(self, request: bytes) -> np.ndarray:
        self._socket.sendall(request)
        if b" 200 " not in (status := self._answers.readline()):
            raise RuntimeError(f"the server answered {status!r}")
        headers = dict(line.split(b": ", 1) for line in iter(self._answers.readline, b"\r\n"))
        body = self._answers.read(int(headers[b"Content-Length"]))
        return np.frombuffer(body, "float32", offset=int(headers[b"Inference-Header-Content-Length"]))

    def close(self) -> None:
        self._answers.close()
        self._socket.close()


@contextmanager
def _serving(bundle: edgeship.Bundle) -> Iterator[Server]:
    command = [str(bundle.path / "agent"), "serve", "--host", "127.0.0.1", "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            for line in process.stderr or ():
                log += line
                if line.startswith("ready"):
                    break
            else:
                raise RuntimeError(log)
            yield Server(bundle, int(re.findall(r"listening on .*:(\d+)", log)[0]))
        finally:
            process.terminate()


def _latencies_ms(server: Server, x: np.ndarray, calls: int) -> tuple[float, float]:
    """The medians of a request's time in the model, and of the rest of it as the client sees it."""
    request, inside, outside = server.request(x), [], []
    with closing(Client(server)) as client:
        spent = 0.0
        for _ in range(calls):
            start = time.perf_counter()
            client.call(request)
            whole = time.perf_counter() - start
            before, spent = spent, server.metric("edgeship_inference_duration_seconds_sum")
            inside.append(spent - before)
            outside.append(whole - inside[-1])
    return statistics.median(inside) * 1e3, statistics.median(outside) * 1e3


def _rate_and_memory(server: Server, calls: int) -> tuple[float, float, float]:
    """Requests a second from one client, and the server's megabytes before and after them."""
    request = server.request(np.ones((1, 16), "float32"))
    with closing(Client(server)) as client:
        for _ in range(1000):
            client.call(request)
        before, start = server.metric("process_resident_memory_bytes"), time.perf_counter()
        for _ in range(calls):
            client.call(request)
        rate = calls / (time.perf_counter() - start)
    return rate, before / 1e6, server.metric("process_resident_memory_bytes") / 1e6


def _crowd(server: Server, model: torch.nn.Linear, clients: int, seconds: float) -> tuple[int, int]:
    """The answers, and the wrong ones. Every request has inputs of its own, so a mixed-up answer is wrong."""
    weight, bias = model.weight.detach().numpy(), model.bias.detach().numpy()
    end = time.monotonic() + seconds

    def work(seed: int) -> tuple[int, int]:
        rng, wrong = np.random.default_rng(seed), 0
        with closing(Client(server)) as client:
            for answers in count(1):  # noqa: B007
                x = rng.standard_normal((1, 16), "float32")
                wrong += not np.allclose(client.call(server.request(x)), x[0] @ weight.T + bias, atol=1e-5)
                if time.monotonic() > end:
                    break
        return answers, wrong

    with ThreadPoolExecutor(clients) as pool:
        answers, wrong = map(sum, zip(*pool.map(work, range(clients)), strict=True))
    return answers, wrong


def report(quick: bool = False) -> str:
    calls, seconds = (10_000, 2) if quick else (100_000, 60)
    # The quick run sends the same bytes to a model that compiles at once.
    pooled = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 1000))
    name = "a pooling model" if quick else "ResNet-18"
    module, (image,) = (pooled.eval(), (torch.randn(1, 3, 224, 224),)) if quick else models.load(name)
    with _serving(edgeship.build(module, (image,))) as server:
        inside, outside = _latencies_ms(server, image.numpy(), 200)
    tiny = torch.nn.Linear(16, 8).eval()
    with _serving(edgeship.build(tiny, (torch.randn(1, 16),))) as server:
        rate, before, after = _rate_and_memory(server, calls)
        answers, wrong = _crowd(server, tiny, 64, seconds)
    rows = {
        f"A binary request to {name}: in the model": f"{inside:.2f} ms",
        "The rest of that request": f"{outside:.2f} ms; the whole is {1 + outside / inside:.3f}× the model",
        "A tiny model, one client": f"{rate:,.0f} requests a second",
        f"The server's memory over {calls:,} requests": f"{before:.2f} MB before, {after:.2f} MB after",
        f"64 clients for {seconds} s": f"{answers:,} answers, {wrong} wrong",
    }
    lines = (f"| {what} | {figure} |" for what, figure in rows.items())
    return "\n".join(["| Over loopback, one thread | Measured |", "| --- | --- |", *lines])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds, to see that it runs")
    print(report(parser.parse_args().quick))
