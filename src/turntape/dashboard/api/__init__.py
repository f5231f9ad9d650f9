"""The JSON API. Routes validate their input and delegate to the layers below."""
