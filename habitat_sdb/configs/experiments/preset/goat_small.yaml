# @package _global_
defaults:
  - duet_small
  - _self_

policy:
  tokenizer: google-bert/bert-base-uncased
  room_types: 8
  clusters: 8
  refresh_every: 250
  dictionary_episodes: 1000
