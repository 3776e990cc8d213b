"""Draw docs/perplexity.svg from the results of `conversion`. It needs matplotlib."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

from tests.benchmarks.harness import RESULTS

# MB and perplexity, by the same protocol as ours; see docs/benchmarks.md.
LLAMA_CPP = {"IQ1_S": (412, 652), "Q2_K": (675, 14.62)}
ORIGINALS = {"1.7b": ("SmolLM2-1.7B-Instruct", 10.01), "135m": ("SmolLM2-135M", 13.76)}


def points(pattern):
    runs = [json.loads(path.read_text())["figures"] for path in (RESULTS / "conversion").glob(f"{pattern}.json")]
    return sorted((run["file_bytes"] / 1e6, run["perplexity"]) for run in runs if "perplexity" in run)


def draw(axes, label, marks, colour, line="-", below=False):
    marks = [(size, figure["figure"] if isinstance(figure, dict) else figure) for size, figure in marks]
    axes.plot(*zip(*marks, strict=True), marker="o", linestyle=line, color=colour, label=label)
    for mark in marks:
        offset = (-28, -10) if below else (-4, 7)
        axes.annotate(f"{mark[1]:.3g}", mark, xytext=offset, textcoords="offset points", color=colour)


def main():
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "roleq"}
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for axes, (model, effort) in zip(panels, (("1.7b", "quick"), ("135m", "standard")), strict=True):
        for recipe, colour in (("best", "tab:blue"), ("paper", "tab:orange")):
            draw(axes, f"roleq, {recipe}", points(f"{model}-{recipe}-{effort}*"), colour, below=recipe == "best")
        name, original = ORIGINALS[model]
        axes.axhline(original, color="grey", linestyle=":", label="the original")
        axes.set(title=f"{name}, {effort}", xlabel="file size, MB", ylabel="WikiText-2 perplexity", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.margins(0.12)
    draw(panels[0], f"llama.cpp {' and '.join(LLAMA_CPP)}", LLAMA_CPP.values(), "black", line="")
    panels[1].yaxis.set_minor_formatter("{x:g}")
    panels[0].legend()
    figure.savefig(Path(__file__).parents[2] / "docs/perplexity.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
