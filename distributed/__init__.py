"""Topology, process groups, collectives, the ZeroMQ transport and the step agreement."""
