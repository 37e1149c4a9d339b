"""The results as Markdown tables and a plot."""

from statistics import median

#: A row's peer is the first of these that it has.
PEERS = ("transformers", "PEFT", "TRL", "cp", "llama.cpp")


def _values(results):
    return [value for result in results for value in result["values"]]


def _number(value):
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _figure(results):
    values = _values(results)
    span = f" ({_number(min(values))}-{_number(max(values))})" if len(values) > 1 else ""
    return _number(median(values)) + span


def _peak(results):
    return max(result.get("peak", 0) for result in results) / 1e6


def _cold(results):
    return f", {results[0]['cold']:.0f} s to compile" if results[0].get("cold") else ""


def advantage(row, side):
    """How many times as fast sat is."""
    ratio = median(_values(row["sides"]["sat"])) / median(_values(row["sides"][side]))
    return 1 / ratio if row["unit"] == "s" else ratio


def _peer(row):
    return next((side for side in PEERS if side in row["sides"]), None)


def _line(*cells):
    return "| " + " | ".join(cells) + " |"


def _beside_peers(row):
    sides, peer = row["sides"], _peer(row)
    shares = [value / result["limit"] for result in sides["sat"] if "limit" in result for value in result["values"]]
    memory = f"{_peak(sides['sat']):.0f}"
    if peer and _peak(sides[peer]):
        memory += f", {_peak(sides['sat']) / _peak(sides[peer]):.2f} of {_peak(sides[peer]):.0f}"
    others = [
        f"{side} {_figure(results)}" + (f" in {_peak(results):.0f} MB" if _peak(results) else "")
        for side, results in sides.items()
        if side not in ("sat", peer, "compiled")
    ]
    compiled = sides.get("compiled")
    return _line(
        f"{row['title']}, {row['unit']}",
        _figure(sides["sat"]),
        f"{peer} {_figure(sides[peer])}" if peer else "",
        f"**{advantage(row, peer):.2f}x**" if peer else "",
        f"{_figure(compiled)} in {_peak(compiled):.0f} MB{_cold(compiled)}" if compiled else "",
        f"{median(shares):.0%}" if shares else "",
        memory,
        "; ".join(others),
    )


def tables(results):
    header = ("Work", "sat", "Peer", "sat's speed", "Peer, compiled", "Of the limit", "Peak MB", "Also")
    rows, lines = results["rows"], [results["machine"]]
    if compared := [row for row in rows if not row.get("is_ours")]:
        lines += ["", _line(*header), "|---" * len(header) + "|", *map(_beside_peers, compared)]
    if notes := [row["note"] for row in rows if "note" in row]:
        lines += ["", *notes]
    if own := [row for row in rows if row.get("is_ours")]:
        lines += ["", _line("Work", "With", "sat", "Peak MB"), "|---" * 4 + "|"]
        for row in own:
            for side, found in row["sides"].items():
                names = (f"{row['title']}, {row['unit']}", "") if side == "sat" else ("", side)
                lines.append(_line(*names, _figure(found) + _cold(found), f"{_peak(found):.0f}"))
    return "\n".join(lines)


def plot(results, path):
    from matplotlib.figure import Figure

    rows = [row for row in results["rows"] if not row.get("is_ours") and _peer(row)]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [advantage(row, _peer(row)) for row in rows]
    labels = [f"{row['title']} ({_peer(row)})" for row in rows]
    axes.barh(
        labels, ratios, color=["#4878a8" if ratio >= 1 else "#c8643c" for ratio in ratios], label="the peer named"
    )
    for side, marker, label in (("compiled", "D", "that peer, compiled"), ("llama.cpp", "o", "llama.cpp")):
        if points := [(advantage(r, side), i) for i, r in enumerate(rows) if side in r["sides"] and side != _peer(r)]:
            axes.scatter(*zip(*points, strict=True), marker=marker, c="white", edgecolors="black", label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("sat's speed over the peer's; left of the line it is slower")
    axes.legend(title="Beside", loc="lower right")
    figure.savefig(path, dpi=100)
