"""Signal processing on NumPy arrays. Nothing here imports Pipecat or loads a model."""
