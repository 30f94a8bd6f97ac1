"""One model over several machines, a run of layers on each.

Rank 0 is the model's worker. It decides each pass, embeds its tokens, and holds the last layers and the head.
The other ranks hold the layers before those, in order, and only execute. Rows go round MLX's ring; orders go
over a connection to each node. `orders` and `link` import no MLX, since the front end and nodes use them too.
"""
