"""The chart of docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

from .speed import Results, speedup


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(results)
    for index, (threads, by_model) in enumerate(results.items()):
        places = [row + (index + 0.5) * height - 0.4 for row in range(len(by_model))]
        bars = axes.barh(places, list(map(speedup, by_model.values())), height, label=f"threads: {threads}")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set_yticks(range(len(by_model)), list(by_model))
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("edgeship's speed, as a multiple of ONNX Runtime's (float32, batch 1)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
