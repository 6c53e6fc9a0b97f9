"""Evaluating any habitat.Agent on a benchmark."""
