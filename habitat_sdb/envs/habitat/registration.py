"""This module is imported right after `habitat`. Each one below adds its parts to Habitat's registry or to Hydra's."""

from habitat_sdb.envs.habitat import dataset, measures, patches, schemas, sensors, simulator, task

__all__ = ["dataset", "measures", "schemas", "sensors", "simulator", "task"]

patches.apply()
