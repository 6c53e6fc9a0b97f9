"""Imported right after `habitat`: each module below adds its parts to Habitat's registry or to Hydra's."""

import multiprocessing

from habitat_sdb.envs.habitat import dataset, measures, schemas, sensors, simulator, task

__all__ = ["dataset", "measures", "schemas", "sensors", "simulator", "task"]

# VectorEnv's workers start from a fork server, which has to import us before it imports Habitat.
multiprocessing.set_forkserver_preload(["habitat_sdb", "habitat", "__main__"])
