"""All that Waypost knows of JAX and Flax. Importing these files imports neither."""
