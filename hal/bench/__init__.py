"""`hal bench`: hal, its peers and the hardware floor on fixed workloads. All of it is private."""
