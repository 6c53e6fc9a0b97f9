name: r2r
