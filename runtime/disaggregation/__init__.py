"""How a prefill server and a decode server find each other, and agree on a call's two halves."""
