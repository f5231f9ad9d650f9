"""The checks behind `turntape doctor`: settings, providers, storage and trace back ends."""
