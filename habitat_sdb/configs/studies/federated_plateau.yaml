about: Every federated method on R2R, from an EnvDrop that was trained centrally on the same houses, at a tenth of its rate.
metrics: [sr, spl, ndtw, ne]
backbone: envdrop_r2r
settings: [federated.rounds=30, federated.validate_every=10, federated.checkpoint_every=10]
at_scale:
  paper: [train.lr=1e-5]
  stand_ins:
    - backbone.train.iterations=3000
    - backbone.train.sample_weight=0
    - train.lr=2e-4
    - train.sample_weight=0
    - federated.finetune_epochs=4
  demo: [train.lr=2e-4]
arms:
  - {name: FedVLN, experiment: fedvln_r2r}
  - {name: FedVLN + fine-tuning, experiment: fedvln_r2r, settings: [federated.method=fedvln_finetune]}
  - {name: pFedNavi, experiment: pfednavi_r2r}
  - {name: FedProx, experiment: fedvln_r2r, settings: [federated.method=fedprox]}
  - {name: FedPer, experiment: fedvln_r2r, settings: [federated.method=fedper]}
  - {name: Ditto, experiment: fedvln_r2r, settings: [federated.method=ditto]}
  - {name: FedALA, experiment: fedvln_r2r, settings: [federated.method=fedala]}
  - {name: Each house alone, experiment: fedvln_r2r, settings: [federated.method=alone]}
