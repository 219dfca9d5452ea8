"""Plans which nodes are on, and how each service's traffic is shared among them. It does no I/O.

`planner.FleetPlanner` is the way in. Each service gives it a `demand.ServiceDemand`.
"""
