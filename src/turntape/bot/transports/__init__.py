"""The call endpoints: WebRTC, WebSocket and Twilio."""
