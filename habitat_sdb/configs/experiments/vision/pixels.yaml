# For a policy that has a vision model of its own.
source: auto
width: 224
height: 224
encoder: colours
