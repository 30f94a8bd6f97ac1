"""`paceline node`: it lends this machine to servers that have its key. Like the front end, it runs no MLX."""
