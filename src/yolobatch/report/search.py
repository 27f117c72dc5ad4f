"""Renders evolve.html: the progress of a hyperparameter search, and fitness against each hyperparameter."""

import itertools
from typing import Any

from yolobatch.report.charts import Axis, render_chart
from yolobatch.report.page import render_template


def render_search_page(name: str, rows: list[dict[str, Any]], parameters: list[str]) -> str:
    """Render the page from `rows`, the rows of evolve.csv."""
    rows_by_state = {state: [row for row in rows if row["state"] == state] for state in ("finished", "stopped")}
    fitness = Axis("fitness", 0, max(row["fitness"] for row in rows) * 1.1 or 1)

    def build_points(key: str) -> dict[str, Any]:
        return {
            state: [(row[key], row["fitness"]) for row in state_rows] for state, state_rows in rows_by_state.items()
        }

    best_so_far = list(
        zip((row["trial"] for row in rows), itertools.accumulate((r["fitness"] for r in rows), max), strict=True)
    )
    charts = [
        render_chart(
            "Trials", Axis("trial", 0, rows[-1]["trial"]), fitness, {"best so far": best_so_far}, build_points("trial")
        )
    ]
    for parameter in parameters:
        axis = Axis(parameter, 0, max(row[parameter] for row in rows) * 1.1 or 1)
        charts.append(render_chart(parameter, axis, fitness, dots=build_points(parameter)))
    best = max(rows_by_state["finished"] or rows, key=lambda row: row["fitness"])
    return render_template(
        "search.html", name=name, rows=rows, first=rows[0], best=best, genes=parameters, charts=charts
    )
