about: Every federated method on R2R, from random weights.
metrics: [sr, spl, ndtw, ne]
at_scale:
  stand_ins:
    - train.sample_weight=0
    - federated.rounds=60
    - federated.finetune_epochs=4
    - federated.finetune_lr_factor=0.15
    - federated.validate_every=20
    - federated.checkpoint_every=20
arms:
  - {name: FedVLN, experiment: fedvln_r2r}
  - {name: FedVLN + fine-tuning, experiment: fedvln_r2r, settings: [federated.method=fedvln_finetune]}
  - {name: pFedNavi, experiment: pfednavi_r2r}
  - {name: FedProx, experiment: fedvln_r2r, settings: [federated.method=fedprox]}
  - {name: FedPer, experiment: fedvln_r2r, settings: [federated.method=fedper]}
  - {name: Ditto, experiment: fedvln_r2r, settings: [federated.method=ditto]}
  - {name: FedALA, experiment: fedvln_r2r, settings: [federated.method=fedala]}
  - {name: Each house alone, experiment: fedvln_r2r, settings: [federated.method=alone]}
