"""The request and response shapes of each route, and the HTTP server that carries them."""
