name: demo_rxr
