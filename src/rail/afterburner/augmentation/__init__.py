"""Training set augmentation by SED matching to the survey (Broussard & Gawiser 2021, section 4.4)."""
