"""The workflows shared by all models: training, prediction on a catalogue, and processing of the results."""
