# The demo, with an object to name at the end.
defaults:
  - demo
  - override benchmark: demo_reverie
  - _self_
