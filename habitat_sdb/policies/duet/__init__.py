"""DUET (Chen et al., 2022): a dual-scale graph transformer."""
