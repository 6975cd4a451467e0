"""Draws predicted against measured step times, from the file that compare_plans.py writes.

./dev peers python3 benchmarks/plan_choice/plot_plans.py results.json docs/calibration.svg
"""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot, ticker  # type: ignore[import-not-found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    links = list(dict.fromkeys(result["link"] for result in results))
    models = list(dict.fromkeys(result["model"] for result in results))

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "partita"})
    figure, panels = pyplot.subplots(
        1, len(links), figsize=(4.8 * len(links), 4.8), squeeze=False, layout="constrained"
    )
    for link, panel in zip(links, panels[0], strict=True):
        own = [result for result in results if result["link"] == link]
        times = [1e3 * result[key] for result in own for key in ("measured", "predicted")]
        ends = [min(times) / 1.2, max(times) * 1.2]
        low, high = ([end * factor for end in ends] for factor in (0.9, 1.1))
        panel.fill_between(ends, low, high, color="0.9", label="within 10%")
        dot: dict[str, object] = {"s": 16}
        series = [(model, [r for r in own if r["model"] == model], dot) for model in models]
        ring = {"s": 90, "facecolors": "none", "edgecolors": "black"}
        series.append(("auto", [r for r in own if r["plan"] == "auto"], ring))
        for label, points, style in series:
            x, y = ([1e3 * point[key] for point in points] for key in ("measured", "predicted"))
            panel.scatter(x, y, label=label, **style)
        panel.set(xscale="log", yscale="log", title=link)
        panel.set(xlabel="measured step, ms", ylabel="predicted step, ms")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_ticks([first * 10**power for power in range(4) for first in (1, 2, 5)])
            axis.set_major_formatter(ticker.ScalarFormatter())
            axis.set_minor_formatter(ticker.NullFormatter())
        panel.set(xlim=ends, ylim=ends)
    panels[0][0].legend(frameon=False)
    figure.savefig(args.image, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
