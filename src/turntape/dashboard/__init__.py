"""The dashboard: a JSON API over the analysis layer, and the pages that display it."""
