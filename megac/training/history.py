"""The numbers of a finished job."""

from typing import Any


class History(list[dict[str, Any]]):
    """One record for each logged step, as in the metrics file. `evaluations` has one for each evaluation."""

    def __init__(self) -> None:
        super().__init__()
        self.evaluations: list[dict[str, Any]] = []

    def plot(self, key: str = "lm loss") -> Any:
        """A matplotlib figure of one key against the iteration. Needs the extra `notebook`."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        validations = [record for record in self.evaluations if record["split"] == "validation"]
        for label, records, style in (("training", self, "-"), ("validation", validations, "o")):
            if points := [(record["iteration"], record[key]) for record in records if record.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=label)
                axes.legend()
        axes.set(xlabel="iteration", ylabel=key)
        axes.grid(alpha=0.3)
        return figure
