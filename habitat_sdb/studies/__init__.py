"""Studies, which train and score several arms over several seeds to make a paper's table."""
