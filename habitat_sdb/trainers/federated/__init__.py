"""Federated learning with one client for each house: pFedNavi, FedVLN (FedAvg) and their baselines.

A round starts in trainer.py. client.py is a client's local round, and server.py is the aggregation.
"""
