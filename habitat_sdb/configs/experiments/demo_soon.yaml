# The demo, with an object to point at in the end.
defaults:
  - demo
  - override benchmark: demo_soon
  - _self_
