"""Federated training, a house per client: pFedNavi, FedVLN and their yardsticks."""
