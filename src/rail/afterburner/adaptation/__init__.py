"""Domain adaptation from the training set to a survey, using photometry alone. docs/adaptation.md has the methods."""
