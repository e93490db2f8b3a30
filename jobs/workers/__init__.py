"""Ray: the cluster, what a step demands of it, and the pools of actors."""
