# @package _global_
defaults:
  - duet_demo
  - _self_

policy:
  room_types: 8
  clusters: 8
  refresh_every: 250
  dictionary_episodes: 300
