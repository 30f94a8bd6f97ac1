# Runs Paceline on an NVIDIA GPU:
#   docker compose -f docker/compose.yaml -f docker/compose.cuda.yaml up -d --build
services:
  paceline:
    build:
      target: cuda
    environment:
      # The default budget is a share of the host's memory, which says nothing about the GPU's.
      PACELINE_MEMORY_BYTES: ${PACELINE_MEMORY_BYTES:?set it to about 90% of the GPU's memory, such as 22GiB}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
