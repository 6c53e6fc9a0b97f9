about: pFedNavi's convergence on R2R, with every client in every round. In the paper the loss reaches 3 after 208 rounds, against FedVLN's 288.
metrics: [sr, spl, osr, cls, ndtw, ne]
settings: [federated.participation=1]
arms:
  - {name: FedVLN, experiment: fedvln_r2r}
  - {name: pFedNavi, experiment: pfednavi_r2r}
