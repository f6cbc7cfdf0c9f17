"""The numbers of a finished job."""

import io
from functools import partial
from typing import Any


def _png(figure: Any) -> bytes:
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()


class History(list[dict[str, Any]]):
    """One record for each logged step, as in the metrics file. `evaluations` has one for each evaluation."""

    def __init__(self) -> None:
        super().__init__()
        self.evaluations: list[dict[str, Any]] = []

    def _first_key(self) -> str:
        """In a record the losses follow the iteration."""
        return next((key for record in self for key in record if key != "iteration"), "lm loss")

    def plot(self, key: str | None = None) -> Any:
        """A matplotlib figure of one key, by default the first loss, against the iteration. Needs `[notebook]`."""
        from matplotlib.figure import Figure

        key, keys = key or self._first_key(), {name for record in (*self, *self.evaluations) for name in record}
        if keys and key not in keys:
            raise KeyError(f"the history has no {key!r}; it has {', '.join(sorted(keys))}")
        figure = Figure(figsize=(7, 3.5), layout="constrained")
        axes = figure.subplots()
        validations = [record for record in self.evaluations if record["split"] == "validation"]
        for label, records, style in (("training", self, "-"), ("validation", validations, "o")):
            if points := [(record["iteration"], record[key]) for record in records if record.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style if len(points) > 1 else "o", label=label)
                axes.legend(loc="upper right")
        axes.set(xlabel="iteration", ylabel=key)
        axes.grid(alpha=0.3)
        vars(figure)["_repr_png_"] = partial(_png, figure)  # else a notebook draws it only once pyplot is in use
        return figure

    def __repr__(self) -> str:
        key, parts = self._first_key(), [f"{len(self)} records", f"{len(self.evaluations)} evaluations"]
        if logged := [record for record in self if record.get(key) is not None]:
            ends = (f"{record[key]:.4g} at iteration {record['iteration']}" for record in (logged[0], logged[-1]))
            parts.append(f"{key} from {' to '.join(ends)}")
        return f"History({', '.join(parts)})"
