# For habitat.get_config and habitat.Benchmark, after `import habitat_sdb`.
defaults:
- /habitat: habitat_config_base
- /habitat/dataset: graph_vln
- /habitat/simulator: graph
- /habitat/task: graph_vln
- _self_
habitat:
  seed: 0
  environment:
    max_episode_steps: 0
    iterator_options:
      shuffle: false
  dataset:
    split: val_seen
    benchmark:
      name: demo
      train_split: train
      validation_splits:
      - val_seen
      shuffle_instructions: false
    data:
      roots: []
      connectivity: null
      annotations: null
      scenes: null
      labels: null
    episodes: 2
  simulator:
    device: auto
    data:
      roots: []
      connectivity: null
      annotations: null
      scenes: null
      labels: null
    vision:
      houses: demo
      renderer: builtin
      width: 32
      height: 32
      vfov_deg: 60.0
      encoder: colours
      blank: false
      scene_memory_gb: 8.0
  task:
    spl_by_described_path: false
