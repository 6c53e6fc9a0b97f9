"""The rollout, the objectives, evaluation and the training loops."""
