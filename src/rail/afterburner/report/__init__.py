"""The HTML report, and the plots that it shares with notebooks."""
