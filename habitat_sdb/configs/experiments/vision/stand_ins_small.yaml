houses: stand_ins
width: 32
height: 32
encoder: colours
