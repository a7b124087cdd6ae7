"""The palette, taken from the current theme."""

from typing import Any

from textual.app import App
from textual.color import Color
from textual.widget import Widget

from breakwatch.present.style import TERMINAL, Palette


def palette_of(app: App[Any]) -> Palette:
    if app.current_theme.ansi:  # the terminal's own colours
        return TERMINAL
    good, bad, warn, accent = (_shade(app, f"text-{name}") for name in ("success", "error", "warning", "primary"))
    return Palette(good, bad, warn, accent, muted=_shade(app, "foreground", 0.62))


def cursor_style(pane: Widget) -> str:
    if pane.app.current_theme.ansi:
        return "bold"
    return f"on {_shade(pane.app, 'primary', 0.3 if pane.has_focus else 0.12)}"


def _shade(app: App[Any], name: str, strength: float = 1) -> str:
    background, colour = (Color.parse(app.theme_variables[each]) for each in ("background", name))
    return background.blend(colour, strength).hex6
