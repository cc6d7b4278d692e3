# Gives the worker the host's GPUs: docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  worker:
    gpus: all
