name: r4r
