"""Federated training across separate computers, on Flower.

The two apps use only Flower's public interface. What that interface cannot do is confined to executor.py,
superlink.py and supernode.py, each of which says why.
"""
