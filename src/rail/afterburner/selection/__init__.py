"""Sample selection: confidence cuts, their expected accuracy, and tomographic bins."""
