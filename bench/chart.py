"""The README's chart. Plain SVG, so that it also works where nothing can be installed."""

from html import escape

from results import Result

WIDTH, LEFT, ROW = 720, 215, 24


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def draw(results: list[Result], caption: str) -> str:
    """A bar for each charted speed ratio, under its result's title."""
    groups = [(result.title, [f for f in result.figures if f.in_chart]) for result in results]
    groups = [(title, figures) for title, figures in groups if figures]
    unit = (WIDTH - LEFT - 60) / max([1, *(f.value for _, figures in groups for f in figures)])
    parts = [
        text(12, 24, "How many times faster ampengine is", 'font-size="16" font-weight="bold"')
    ]
    y = 30
    for title, figures in groups:
        y += ROW + 4
        parts.append(text(12, y, title, 'font-weight="bold"'))
        for figure in figures:
            y += ROW
            length = figure.value * unit
            parts += [
                text(LEFT - 8, y, figure.name.replace("speed over", "than"), 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y - 14}" width="{length:.0f}" height="18" fill="#2a6fb0"/>',
                f'<path d="M{LEFT + unit:.0f} {y - 14}v18" stroke="white"/>',
                text(LEFT + length + 6, y, f"{figure.value:.1f}x"),
            ]
    y += ROW + 6
    parts.append(text(12, y, f"{caption}. The white line is the peer's speed.", 'fill="#555"'))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 12}" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([head, *parts, "</svg>\n"])
