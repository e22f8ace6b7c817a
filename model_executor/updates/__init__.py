"""Changes to a running rank for RL: new weights, and memory that is given back for a while."""
