name: demo_reverie
