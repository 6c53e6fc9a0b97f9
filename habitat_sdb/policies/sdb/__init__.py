"""SDB: K hypotheses a step, blended in training and chosen among in execution."""
