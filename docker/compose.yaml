# Paceline with Home Assistant beside it. From the checkout's root:
#   echo "PACELINE_API_KEY=$(openssl rand -hex 24)" > docker/.env
#   docker compose -f docker/compose.yaml up -d
# In Home Assistant, add the llama.cpp integration with http://paceline:8000/v1 and that key.
name: paceline

services:
  paceline:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cpu
    environment:
      # Nobody outside a container is on its loopback address, so the dashboard needs a key.
      PACELINE_API_KEY: ${PACELINE_API_KEY:?put a long random key in docker/.env}
      PACELINE_MODEL: ${PACELINE_MODEL:-}
      PACELINE_DRAFT_MODEL: ${PACELINE_DRAFT_MODEL:-}
      PACELINE_QUANTIZE: ${PACELINE_QUANTIZE:-}
      PACELINE_MEMORY_BYTES: ${PACELINE_MEMORY_BYTES:-}
      PACELINE_ENABLE_THINKING: "false" # Home Assistant cannot turn it off, and would wait for it
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - models:/models
      - data:/data
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 40s # longer than drain_s
    restart: unless-stopped

  homeassistant:
    image: ghcr.io/home-assistant/home-assistant:stable
    environment:
      TZ: ${TZ:-UTC}
    ports:
      - 8123:8123
    volumes:
      - homeassistant:/config
    # The house does not wait for a model to download.
    depends_on: [paceline]
    restart: unless-stopped

volumes:
  models:
  data:
  homeassistant:
