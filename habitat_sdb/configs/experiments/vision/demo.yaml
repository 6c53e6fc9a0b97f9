houses: demo
width: 32
height: 32
encoder: colours
