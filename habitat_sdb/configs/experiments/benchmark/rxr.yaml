name: rxr
