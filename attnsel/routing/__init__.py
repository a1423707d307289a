"""Finding a model's attention layers and sending their SDPA calls to dispatch."""
