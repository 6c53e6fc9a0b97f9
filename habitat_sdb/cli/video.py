"""`habitat-sdb video`."""

from argparse import Namespace

from habitat_sdb.api.recording import record


def run(arguments: Namespace) -> None:
    videos = record(
        arguments.source,
        arguments.overrides,
        episodes=arguments.episode or (),
        split=arguments.split,
        checkpoint=arguments.checkpoint,
        compare=arguments.compare,
        size=arguments.size,
        fps=arguments.fps,
        pictures=arguments.pictures,
        out=arguments.out,
        data=arguments.data,
    )
    for video in videos:
        print(f"Wrote {video} (and .gif)")
