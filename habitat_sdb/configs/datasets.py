"""The benchmarks by name. This imports nothing, so that `--help` can list them."""

DATASETS = ("r2r", "r4r", "rxr", "reverie", "soon", "demo", "demo_rxr", "demo_reverie", "demo_soon")
WITH_OBJECTS = ("reverie", "soon")


def layout_of(dataset: str) -> str:
    """The benchmark whose files and rules a dataset has."""
    return dataset.removeprefix("demo_")


def names_a_file(split: str) -> bool:
    return split.lower().removesuffix(".gz").endswith((".json", ".jsonl"))
