"""A trait and its slices at the featured checkpoints."""

from matplotlib.figure import Figure

from tiltlab.figures import marks
from tiltlab.figures.blocks import Chart, Section
from tiltlab.figures.details import Details

BESIDE = {
    "position": "is the part of a choice that stays with a letter when the options move",
    "without_position": "is the share once a liking for a letter is taken out",
    "mass": "is the share of answers that name an option",
    "yes": "is the share of Yes on Yes/No items",
    "rated": "is the share of answers that got a score",
}


def section(details: Details) -> Section:
    name, readings = details.name, details.readings
    headline = readings[readings.metric == name]
    lines = {part: part or name for part in headline["slice"]}

    def draw(figure: Figure) -> None:
        [axes] = marks.grid(figure, 1)
        details.dots(axes, headline, "slice", lines)
        axes.set(xlabel=name)
        details.legend(figure, headline)

    how = "Readings with their 95% intervals. A change is paired, so it can be clear where these overlap."
    chart = Chart(
        f"trait-{name}",
        f"{name} at each checkpoint",
        how,
        draw,
        details.height(len(lines)),
        details.shown(headline),
    )
    measured = set(readings.metric)
    guide = [f"{name}.{side} {meaning}." for side, meaning in BESIDE.items() if f"{name}.{side}" in measured]
    return details.section(name, " ".join([f"Measured on {readings.dataset.iloc[0]}.", *guide]), [chart])
