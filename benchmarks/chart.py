"""Renders the speed benchmark as an SVG bar chart."""

LABEL_WIDTH = 170
MAX_BAR_WIDTH = 400
ROW_HEIGHT = 26
HEADER_HEIGHT = 52


def render_chart(model_name, totals_by_backend):
    mean_seconds = {
        name: (totals["new"] / totals["count"], totals["cached"] / totals["count"])
        for name, totals in totals_by_backend.items()
    }
    scale = MAX_BAR_WIDTH / max(new for new, _ in mean_seconds.values())
    elements = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-weight="bold">Seconds per BFCL request, {model_name} on CPU</text>',
        '<text x="10" y="38" fill="#555">Dark: tools cached. Whole bar: new tools.</text>',
    ]
    for index, (name, (new, cached)) in enumerate(mean_seconds.items()):
        y = HEADER_HEIGHT + index * ROW_HEIGHT
        color = "#0b6bcb" if name.startswith("surecall") else "#666"
        elements.append(f'<text x="{LABEL_WIDTH - 8}" y="{y + 14}" text-anchor="end">{name}</text>')
        for seconds, opacity in ((new, 0.35), (cached, 1)):
            size = f'width="{seconds * scale:.1f}" height="18"'
            elements.append(f'<rect x="{LABEL_WIDTH}" y="{y}" {size} fill="{color}" opacity="{opacity}"/>')
        label_x = LABEL_WIDTH + new * scale + 6
        elements.append(f'<text x="{label_x:.1f}" y="{y + 14}">{cached:.1f} / {new:.1f}</text>')
    width = LABEL_WIDTH + MAX_BAR_WIDTH + 90
    height = HEADER_HEIGHT + len(mean_seconds) * ROW_HEIGHT + 6
    body = "\n".join(elements)
    font = 'font-family="sans-serif" font-size="13"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {font}>\n{body}\n</svg>\n'
    )
