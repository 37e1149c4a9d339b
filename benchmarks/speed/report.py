"""The results, as one Markdown table and one plot."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """One cell of the table: a figure for one model, and the target that it is held to."""

    #: What was measured, against what. It names the table's row.
    title: str
    value: float
    #: How to print the value and the target, such as "{:.2f}x".
    form: str
    #: The measurements that the value comes from.
    detail: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def margin(self) -> float | None:
        """How many times as good as its target the value is. None without a target."""
        if self.at_least is not None:
            return self.value / self.at_least
        return None if self.at_most is None else self.at_most / self.value

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.form.format(self.at_least)}"
        return "none" if self.at_most is None else f"≤ {self.form.format(self.at_most)}"

    @property
    def cell(self) -> str:
        verdict = "" if self.margin is None else " holds" if self.margin >= 1 else " MISSES"
        return f"**{self.form.format(self.value)}**{verdict} ({self.detail})"


#: For each model, its results in order.
Results = dict[str, list[Result]]


def _by_title(results: Results) -> dict[str, dict[str, Result]]:
    rows = {}
    for model, found in results.items():
        for result in found:
            rows.setdefault(result.title, {})[model] = result
    return rows


def _short(model):
    return model.rpartition("/")[2]


def table(results: Results) -> str:
    lines = [["Work", "Target", *map(_short, results)], ["---"] * (2 + len(results))]
    for title, row in _by_title(results).items():
        targets = "; ".join(dict.fromkeys(result.target for result in row.values()))
        lines.append([title, targets, *(row[model].cell if model in row else "" for model in results)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(results: Results, path: str) -> None:
    """Draw a bar for each result that has a target, from the target's line: to the right if it holds."""
    from matplotlib.figure import Figure

    rows = _by_title({model: [r for r in found if r.margin is not None] for model, found in results.items()})
    figure = Figure(figsize=(11, 1.4 + 0.36 * len(rows)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(results)
    for index, model in enumerate(results):
        found = {place: row[model] for place, row in enumerate(rows.values()) if model in row}
        places = [place - 0.4 + (index + 0.5) * height for place in found]
        bars = axes.barh(places, [r.margin - 1 for r in found.values()], height, left=1, label=_short(model))
        axes.bar_label(bars, [r.form.format(r.value) for r in found.values()], padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.margins(x=0.15, y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Result over target: left of the line misses")
    figure.legend(loc="outside upper right", ncols=len(results))
    figure.savefig(path, dpi=100)
