"""`habitat-sdb navigate`."""

import json
import sys
from argparse import Namespace

from habitat_sdb.api.navigation import navigate
from habitat_sdb.common.errors import counted


def run(arguments: Namespace) -> None:
    route = navigate(
        arguments.run,
        arguments.instruction,
        arguments.overrides,
        scan=arguments.scan,
        start=arguments.start,
        heading_deg=arguments.heading,
        checkpoint=arguments.checkpoint,
        video=not arguments.no_video,
        out=arguments.out,
        data=arguments.data,
    )
    lines = [*route.notes, f"{counted(len(route.trajectory) - 1, 'hop')}, {route.length_m:.1f} m:"]
    lines.append(" -> ".join(route.trajectory))
    if route.object_id:
        lines.append(f"Object: {route.object_id}")
    lines += [f"Map: {plan}" for plan in route.maps]
    if route.video:
        lines.append(f"Video: {route.video} (and .gif)")
    print(*lines, sep="\n", file=sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        files = {"video": route.video and str(route.video), "maps": list(map(str, route.maps))}
        print(json.dumps(vars(route) | files))
