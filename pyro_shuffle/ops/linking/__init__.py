"""The sampler of the linking model, as compiled loops for the CPU. docs/linking.md states the model and the sweep."""
