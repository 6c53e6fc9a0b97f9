name: reverie
