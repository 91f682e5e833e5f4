"""`aiquery serve`: the agent loop behind the Supervisor API.

lifecycle -> guard -> routes -> orders -> runs -> store, traces
"""
