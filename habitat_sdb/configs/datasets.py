"""The benchmarks by name. This imports nothing, so that `--help` can list them."""

DATASETS = ("r2r", "r4r", "rxr", "reverie", "soon", "demo", "demo_rxr", "demo_reverie", "demo_soon")
WITH_OBJECTS = ("reverie", "soon")
# The benchmarks that plug-ins have registered, each with the built-in one whose records and rules it has.
REGISTERED: dict[str, str] = {}


def layout_of(dataset: str) -> str:
    """Returns the benchmark whose records and rules a dataset has."""
    return REGISTERED.get(dataset) or dataset.removeprefix("demo_")


def names_a_file(split: str) -> bool:
    """Returns whether a split is given as a file, and not by a name such as val_unseen."""
    return split.lower().removesuffix(".gz").endswith((".json", ".jsonl"))


def is_demo(dataset: str) -> bool:
    """Returns whether a benchmark takes place in the demo's generated houses."""
    return dataset.startswith("demo")
