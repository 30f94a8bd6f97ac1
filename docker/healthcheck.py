"""The image's health check. It imports little, because it runs beside the model every few seconds."""

import os
import sys
from http.client import HTTPConnection, HTTPException

connection = HTTPConnection("127.0.0.1", int(os.environ.get("PACELINE_PORT") or 8000), timeout=8)
try:
    connection.request("GET", "/health")
    response = connection.getresponse()
    print(response.read().decode())
except (OSError, HTTPException) as error:
    sys.exit(f"No answer on port {connection.port}: {error}")
sys.exit(response.status != 200)
