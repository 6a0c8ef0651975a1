"""Plots a sweep's JSON: each contender's speed as a share of the card's floor."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

STYLES: dict[str, dict[str, Any]] = {
    "fused": {"label": "megamoe, fused", "color": "#0b63ce", "linewidth": 2.6, "zorder": 3},
    "unfused": {"label": "megamoe, unfused", "color": "#7fb0ea"},
    "vllm-mxfp4": {"label": "vLLM Mega MoE, MXFP4", "color": "#d9541e"},
    "vllm-block-fp8": {"label": "vLLM Mega MoE, block FP8", "color": "#e8a33d"},
    "flashinfer-mxfp4": {"label": "FlashInfer Mega MoE, MXFP4", "color": "#3a9b5c"},
    "pytorch-bf16": {"label": "PyTorch grouped GEMMs, BF16", "color": "#777777"},
    "pytorch-compiled": {"label": "PyTorch, compiled", "color": "#444444"},
    "deepgemm-grouped": {"label": "DeepGEMM, grouped", "color": "#b0417e"},
    "humming-indexed": {"label": "Humming, indexed", "color": "#7a55c7"},
    "humming-grouped": {"label": "Humming, grouped", "color": "#b49be6"},
}


def plot(document: dict[str, Any], path: Path) -> None:
    rows = document["rows"]
    models, routings = (list(dict.fromkeys(row[key] for row in rows)) for key in ("model", "routing"))
    figure = Figure(figsize=(max(5 * len(models), 8), 3.2 * len(routings) + 1), layout="constrained")
    panels = figure.subplots(len(routings), len(models), squeeze=False, sharey=True)
    for routing, panel_row in zip(routings, panels, strict=True):
        for model, panel in zip(models, panel_row, strict=True):
            shown = sorted(
                (r for r in rows if (r["model"], r["routing"]) == (model, routing)), key=lambda r: r["tokens"]
            )
            for name, style in STYLES.items():
                if timed := [row for row in shown if name in row["us"]]:
                    shares = [100 * (row["floor_us"] or min(row["us"].values())) / row["us"][name] for row in timed]
                    panel.plot([row["tokens"] for row in timed], shares, marker="o", markersize=4, **style)
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter("{x:g}")
            panel.set(title=f"{model}, {routing} routing", xlabel="tokens")
            panel.grid(alpha=0.3)
        panel_row[0].set_ylabel(f"speed, % of the {'floor' if document['floor'] else 'fastest'}")
    panels[0][0].set_ylim(bottom=0)
    lines = {line.get_label(): line for panel in panels.flat for line in panel.get_lines()}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"One MoE layer on {document['device']} (higher is better)")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="the plot goes beside it, as a PNG")
    source = parser.parse_args().sweep
    if not source.is_file():
        parser.error(f"{source} is not a file; pass the JSON that sweep.py wrote")
    plot(json.loads(source.read_text()), source.with_suffix(".png"))
