"""Tables and the plot for benchmarks/speed.py."""

import numpy as np

COLORS = {"stock": "#8b949e", "turntape": "#7c5cf0"}


def flatten_measurements(measured):
    flat = {}
    for name, value in measured.items():
        if isinstance(value, list):
            flat[f"{name} (count)"] = len(value)
            flat |= {f"{name} p{p}": round(np.percentile(value, p)) for p in (50, 95) if value}
        else:
            flat[name] = value
    return flat


def format_table(title, sides):
    stock, turntape_side = flatten_measurements(sides["stock"]), flatten_measurements(sides["turntape"])
    rows = [f"\n{title:<28}{'stock':>9}{'turntape':>10}{'ratio':>8}"]
    for name in stock | turntape_side:
        a, b = stock.get(name), turntape_side.get(name)
        ratio = f"{b / a:.2f}" if a and b is not None else ""
        rows.append(f"  {name:<26}{'' if a is None else a:>9}{'' if b is None else b:>10}{ratio:>8}")
    return "\n".join(rows)


def render_plot(results):
    """Every turn as a dot, with a bar at each median."""
    parts = {name: sides for name, sides in results.items() if "added_ms" in sides["stock"]}
    left, width, top, row, max_ms = 170, 560, 56, 52, 1000
    bottom = top + row * len(parts)

    def x(ms):
        return round(left + width * min(ms, max_ms) / max_ms, 1)

    def text(at_x, at_y, words, anchor="start", fill="#57606a"):
        return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}" fill="{fill}">{words}</text>'

    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        text(
            16,
            26,
            "The latency that the pipeline adds to the providers' delays, turn by turn",
            fill="#1f2328",
        ),
        text(x(800), 26, "stock", fill=COLORS["stock"]),
        text(x(900), 26, "turntape", fill=COLORS["turntape"]),
    ]
    for ms in range(0, max_ms + 1, 200):
        shapes.append(f'<path d="M{x(ms)} {top - 10}V{bottom}" stroke="#e6e8eb"/>')
        shapes.append(text(x(ms), bottom + 18, f"{ms}{'+' * (ms == max_ms)} ms", "middle"))
    for index, (name, sides) in enumerate(sorted(parts.items(), key=lambda item: "chromium" in item[0])):
        y = top + row * index + 22
        shapes.append(text(left - 14, y + 4, name.replace(":", ", "), "end"))
        for side, color in COLORS.items():
            added_ms = sides[side]["added_ms"]
            for turn, ms in enumerate(added_ms):
                dot = f'cx="{x(ms)}" cy="{y - 8 + turn * 7 % 17}" r="2.5"'
                shapes.append(f'<circle {dot} fill="{color}" opacity=".5"/>')
            median_ms = round(np.median(added_ms))
            shapes.append(f'<path d="M{x(median_ms)} {y - 12}v24" stroke="#1f2328" stroke-width="1.5"/>')
            shapes.append(text(x(median_ms), y - 16, median_ms, "middle", "#1f2328"))
    size = f'viewBox="0 0 {left + width + 40} {bottom + 34}" font-family="sans-serif" font-size="13"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n{"".join(shapes)}\n</svg>\n'
