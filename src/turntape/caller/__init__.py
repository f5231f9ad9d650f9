"""The WebRTC client behind `turntape call` and `turntape.testing.Caller`."""
