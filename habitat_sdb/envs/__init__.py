"""The batched graph world, its expert and its metrics."""
