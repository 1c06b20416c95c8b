"""TPZ: redshift PDFs from a random forest (Carrasco Kind & Brunner 2013)."""
