"""All that runs in a worker. Only `messages` may be imported by the front end."""
