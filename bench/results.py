"""What a suite reports."""

from dataclasses import dataclass, field

from harness import Timing


@dataclass
class Figure:
    name: str
    value: float
    unit: str = "x"
    least: float | None = None
    most: float | None = None
    in_chart: bool = False

    @property
    def met(self) -> bool:
        return (self.least is None or self.value >= self.least) and (
            self.most is None or self.value <= self.most
        )


@dataclass
class Result:
    title: str
    timings: dict[str, Timing] = field(default_factory=dict)
    figures: list[Figure] = field(default_factory=list)

    def add(
        self,
        name: str,
        value: float,
        unit: str = "x",
        least: float | None = None,
        most: float | None = None,
    ) -> None:
        self.figures.append(Figure(name, value, unit, least, most))

    def beats(self, peer: str, least: float | None = None, in_chart: bool = True) -> None:
        if peer in self.timings:
            ratio = self.timings[peer].over(self.timings["ampengine"])
            self.figures.append(Figure(f"speed over {peer}", ratio, least=least, in_chart=in_chart))
