# @package _global_
# Adds Habitat's own nodes to an experiment, for `python -m habitat_sdb.run`.
defaults:
  - /habitat/task: graph_vln
  - /habitat: habitat_config_base
  - /habitat/dataset: graph_vln
  - /habitat/simulator: graph
  - /habitat_baselines: habitat_baselines_il_config_base
  - _self_

habitat:
  seed: ${seed}
  dataset:
    split: ${benchmark.train_split}

habitat_baselines:
  trainer_name: vln_${trainer}
  checkpoint_folder: runs/${hydra:job.config_name}
  eval_ckpt_path_dir: ${habitat_baselines.checkpoint_folder}
  eval:
    split: val_unseen
  # -1 leaves the experiment's own value.
  num_updates: -1
  num_environments: -1
  log_interval: -1
  # These leave videos in the run's own folder, at two hops a second.
  video_dir: ""
  video_fps: -1

hydra:
  output_subdir: null
  run:
    dir: .
  job_logging:
    root:
      handlers: [console]
    handlers:
      file:
        delay: true
